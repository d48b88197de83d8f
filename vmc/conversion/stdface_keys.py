"""The keys of a Standard-mode file. Each must be used, or be known to belong to a solver."""

import re

from vmc.conversion.reading import Line
from vmc.support.errors import InputError

SOLVER_KEYS = """
    calcmode calcspec cdatafilehead complextype cparafilehead dsroptredcut dsroptstadel
    dsroptstepdt dt eigenvecio eps epsslater exct expandcoef expecinterval exportall fileprefix
    flgtemp freq hamio initial_iv initialvectype iteration_max lanczos_max lanczoseps lanczostarget
    largevalue lattice_gp method mix ndataidxstart ndataqtysmp ngpu nlanczosmode nmptrans nomega
    nspgaussleg nsplitsize nspstot nsrcg nsroptitrsmp nsroptitrstep nstore numave nvec nvmccalmode
    nvmcinterval nvmcsample nvmcwarmup omegaim omegamax omegamin omegaorg outputexcitedvec
    outputmode pumptype restart rndseed scalapack spectrumqh spectrumql spectrumqw spectrumtype
    tdump tshift uquench vecpoth vecpotl vecpotw
""".split()  # noqa: SIM905
# The cell over which mVMC's wavefunction repeats.
SUBLATTICE_KEY = re.compile(r"(a[012])?[wlh]sub")


class Keys:
    """Names ignore case. Each value is taken once, so that what is left was not understood."""

    def __init__(self, lines: list[Line]) -> None:
        self._left: dict[str, tuple[Line, str]] = {}
        self.of_solvers: list[str] = []
        for line in lines:
            # These programs drop blanks, quotes, colons and semicolons wherever they stand.
            key, *values = re.sub(r"[\s\"“”:;]", "", line.text).replace("’", "'").split("=")
            if len(values) != 1 or not (key and values[0]):
                raise line.error("expected key = value. Correct the line, or get the whole file.")
            if key.lower() in SOLVER_KEYS or SUBLATTICE_KEY.fullmatch(key.lower()):
                self.of_solvers.append(key)
            elif self._left.setdefault(key.lower(), (line, values[0]))[0] != line:
                raise line.error(f"{key} is given twice. Keep one.")

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._left

    def text(self, name: str) -> str:
        if name not in self:
            raise InputError(f"The key {name} is missing. Add it, or get the whole file.")
        return self._left.pop(name.lower())[1].lower()

    def real(self, name: str) -> float | None:
        line, text = self._left.pop(name.lower(), (None, ""))
        return line.numbers(1, text)[0] if line else None

    def whole(self, name: str) -> int | None:
        line, text = self._left.pop(name.lower(), (None, ""))
        return line.integers(1, text)[0] if line else None

    def complex(self, name: str) -> complex | None:
        """It is written as its real and its imaginary part, of which either may be blank."""
        line, text = self._left.pop(name.lower(), (None, ""))
        real, _, imaginary = text.partition(",")
        return complex(*line.numbers(2, f"{real or 0} {imaginary or 0}")) if line else None

    def check_all_are_used(self, system: str) -> None:
        for key, (line, _) in self._left.items():
            raise line.error(
                f"the key {key} is unknown, or has no meaning for {system}. Correct or remove it."
            )
