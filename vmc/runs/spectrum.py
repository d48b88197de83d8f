"""`vmc.spectrum` of one run."""

from pathlib import Path
from typing import Annotated, Any

from vmc.config.derived_operators import summed_term
from vmc.operators.algebra import Operator
from vmc.runs.load import Run, as_trained
from vmc.spectra.driver import find_spectrum
from vmc.spectra.probed import By, probed, usual_by, usual_operator
from vmc.spectra.result import Spectrum
from vmc.storage.spectra import write_spectrum
from vmc.support.checks import Index, Positive, validate
from vmc.support.devices import full_precision
from vmc.support.efforts import Effort, multiple
from vmc.support.errors import InputError
from vmc.support.tables import Table, errors_under

Probe = Annotated[
    str | Operator | dict[str, Any],
    'a name such as "Sz", an operator, or the keys of a term such as {"operators": "S.S"}',
]


def spectrum_of_run(
    run: Run,
    *,
    operator: str | Operator | Table | None = None,
    name: str | None = None,
    by: By | None = None,
    effort: Effort = "normal",
    broadening: float | None = None,
    exact: bool = True,
    seed: int = 0,
    passed: Table | None = None,
) -> tuple[Spectrum, Path | None]:
    """It returns the file of its poles too, if the run has a folder."""
    operator, by = validate("operator", operator, Probe | None), validate("by", by, By | None)
    name = validate("name", name, str | None)
    settings = {
        "effort": multiple(validate("effort", effort, Effort)),
        "broadening": validate("broadening", broadening, Positive | None),
        "exact": validate("exact", exact, bool),
        "seed": validate("seed", seed, Index),
    }
    with full_precision():
        trained = as_trained(run, passed)
        hamiltonian = trained.spin_hamiltonian
        if trained.result is None:
            raise InputError(f"{trained.name} is not finished. Repeat its vmc run first.")
        if trained.folder and not (name or isinstance(operator, str | None)):
            raise InputError('The files of your own operator need a name. Add name="dimer", say.')
        if isinstance(operator, dict):
            with errors_under(name or "operator"):
                operator = summed_term(hamiltonian, operator)[0]
        asked = probed(hamiltonian, operator or usual_operator(hamiltonian), name, by)
        spectrum = find_spectrum(trained, asked, **settings)
    if not trained.folder:
        return spectrum, None
    is_usual = isinstance(operator, str | None) and asked.name == usual_operator(hamiltonian)
    labels = [] if is_usual else [asked.name]
    labels += [f"by_{by}"] if by not in (None, usual_by(hamiltonian)) else []
    return spectrum, write_spectrum(trained.folder, "_".join(labels), spectrum)
