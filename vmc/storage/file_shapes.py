"""What each stored file must hold. Further keys pass, so that later releases can add some."""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    RootModel,
    ValidationError,
    model_validator,
)

from vmc.support.efforts import Reserve
from vmc.support.errors import DamagedFile
from vmc.symmetry.sector_survey import SectorSurvey

Number = FiniteFloat | None
# A complex array is its real part and then its imaginary one.
Numbers = Number | list[Number] | list[list[Number]] | list[list[list[Number]]]
Rows = list[list[FiniteFloat]]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class Versioned(_Strict):
    format: int


class _Inputs(_Strict):
    end: FiniteFloat
    digest: str


class _Signs(_Strict):
    angles: list[FiniteFloat] | None
    positive: bool


class Info(Versioned):
    """run.json"""

    versions: dict[str, str]
    fingerprint: str
    constants: list[FiniteFloat] | None = None  # Without them, the fingerprint holds their bits.
    resumed_from: list[int]
    modules: str
    config: str
    config_digest: str = ""
    steps_before_more_effort: int | None = None
    notes: list[str] = []
    sz_survey: SectorSurvey | None = None
    signs: _Signs | None = None
    reserve: Reserve | None = None
    inputs: _Inputs | None = None  # An evolution has them, and no other run.


class _Kind(_Strict):
    kind: str


class _Model(_Strict):
    model: str


class _Steps(_Strict):
    steps: int


class FilledConfig(_Strict):
    """The config in run.json."""

    lattice: _Kind
    hamiltonian: _Model
    ansatz: _Kind
    sampler: dict[str, Any]
    optimizer: _Steps


class _Time(_Strict):
    time: FiniteFloat


class EvolutionConfig(_Strict):
    """The config in run.json, of an evolution."""

    lattice: _Kind
    hamiltonian: _Model
    ansatz: _Kind
    evolution: _Time


class EvolutionSummary(_Strict):
    """result.json, of an evolution."""

    time: FiniteFloat
    trusted_until: Number
    infidelity: Number
    energy: Number
    error: Number
    final: dict[str, Number]
    n_sites: Annotated[int, Field(ge=1)]
    steps: int
    devices: int
    resumed_from: list[int]
    warnings: list[str]


class Summary(_Strict):
    """result.json"""

    energy: FiniteFloat
    error: Number
    variance: FiniteFloat
    v_score: Number
    exact_energy: Number
    r_hat: Number
    autocorrelation_time: Number
    acceptance: Number
    n_sites: Annotated[int, Field(ge=1)]
    total_sz: Number
    particles: int | None = None
    electrons: int | list[int] | None = None
    species: list[int] | None = None
    symmetry: dict[str, Any]
    steps: int
    devices: int
    resumed_from: list[int]
    warnings: list[str]
    autocorrelation: list[FiniteFloat] = []
    verdict: Literal["converged", "approximate", "unconverged"] | None = None
    excess: Number = None
    excess_scale: Number = None
    evidence: dict[str, FiniteFloat] = {}
    stopped_early: bool = False
    gap: Number = None
    gap_error: Number = None
    overlaps: list[FiniteFloat] = []
    lanczos_energy: Number = None
    lanczos_error: Number = None
    lanczos_variance: Number = None
    lanczos2_energy: Number = None
    lanczos2_error: Number = None
    lanczos2_variance: Number = None
    extrapolated_energy: Number = None
    extrapolated_error: Number = None
    gfmc_energy: Number = None
    gfmc_error: Number = None
    gfmc_kind: Literal["exact", "fixed_node"] | None = None

    @model_validator(mode="after")
    def _has_a_whole_verdict(self) -> Self:
        if (self.verdict is None) != (self.excess is None):
            raise ValueError("it has only one of verdict and excess")
        return self


class LoggedStep(_Strict):
    """A line of log.jsonl."""

    step: int
    energy: Number
    error: Number
    variance: Number
    acceptance: Number


class _Estimate(_Strict):
    value: Numbers
    error: Numbers
    exact: Numbers


class _Entry(_Estimate):
    averaged: bool = False
    own: _Estimate | None = None
    symmetry: list[str] = []
    samples: int
    warnings: list[str]


class Measured(_Strict):
    """observables.json"""

    step: int
    positions: Rows | None = None
    bonds: list[tuple[int, int]] = []
    wave_vectors: Rows = []
    momenta: Rows = []
    zone_periods: Rows = []
    observables: dict[str, _Entry]

    @model_validator(mode="after")
    def _arrays_fit_the_lattice(self) -> Self:
        shapes = {name: np.shape(entry.value) for name, entry in self.observables.items()}  # type: ignore[arg-type]
        expected: dict[str, tuple[int, ...]] = {}
        if "ss" in shapes:
            sites = len(self.positions) if self.positions else max(shapes["ss"], default=0)
            expected = {"ss": (sites, sites), "szsz": (sites, sites)}
            if not {"positions", "bonds"} <= self.model_fields_set:
                raise ValueError("the sites of its correlations are missing")
        if "dimer" in shapes:
            expected["dimer"] = (len(self.bonds),)
        if "structure_factor" in shapes:
            count = len(self.wave_vectors) if self.zone_periods else 0
            expected |= {"structure_factor": (count,), "structure_factor_z": (count,)}
        for name, vectors in (
            ("charge_structure_factor", self.wave_vectors),
            ("momentum_distribution", self.momenta),
        ):
            if len(shapes.get(name, ())) == 1 and vectors:
                expected[name] = (len(vectors) if self.zone_periods else 0,)
        for name, shape in expected.items():
            if shapes.get(name) != shape or np.shape(self.observables[name].error) != shape:  # type: ignore[arg-type]
                raise ValueError(f"{name} does not have the shape {shape}")
        return self


class _PureEstimate(_Strict):
    value: Numbers
    error: Numbers


class Projected(_Strict):
    """gfmc.json. `step` is that of the trained state which was its guide."""

    step: int
    energy: FiniteFloat
    error: FiniteFloat
    kind: Literal["exact", "fixed_node"]
    is_controlled: bool
    positions: Rows | None = None
    bonds: list[tuple[int, int]] = []
    wave_vectors: Rows = []
    zone_periods: Rows = []
    observables: dict[str, _PureEstimate]
    symmetry: list[str] = []
    warnings: list[str]


class _Poles(_Strict):
    omega: list[FiniteFloat]
    omega_error: list[FiniteFloat]
    weight: list[FiniteFloat]


class _ZonePath(_Strict):
    corners: list[tuple[str, FiniteFloat]]
    points: list[tuple[int, FiniteFloat]]


class _Gaps(_Strict):
    value: list[Number]
    error: list[Number]


class StoredSpectrum(_Strict):
    """spectrum.json. `step` is that of the trained state."""

    step: int
    operator: str
    method: Literal["lanczos", "sampled"]
    wave_vectors: Rows | None
    sites: list[int] | None
    poles: list[_Poles]
    gap: _Gaps
    fermi_level: FiniteFloat | None
    broadening: Annotated[FiniteFloat, Field(gt=0)]
    path: _ZonePath | None
    warnings: list[str]


class Remeasured(_Strict):
    """remeasured.json, of a search's finalist."""

    steps: int
    energy: tuple[FiniteFloat, FiniteFloat]
    v_score: tuple[FiniteFloat, FiniteFloat] | None


class Points(Versioned):
    """points.toml"""

    points: dict[Annotated[str, Field(pattern=r"^[^/\\]+$")], dict[str, Any]]


Returned = RootModel[dict[str, bool | int | FiniteFloat | str | None]]
Jobs = RootModel[dict[str, list[str]]]


@contextlib.contextmanager
def reading(path: Path, cure: str) -> Iterator[None]:
    """Turn a failure to read, parse or validate a file into an error that names the cure."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = "it is not valid JSON" if first["type"] == "json_invalid" else first["msg"].lower()
        cause += f", at {place}" if place else ""
        raise DamagedFile(f"{path} is damaged: {cause}. {cure}") from None
    except FileNotFoundError:
        raise DamagedFile(f"{path} is missing. {cure}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise DamagedFile(f"{path} is damaged: {error}. {cure}") from None
