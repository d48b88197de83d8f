"""`vmc.phase_diagram`: all that the runs of a sweep say about its transitions."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from vmc.phases.collapse import Collapse, collapse_of
from vmc.phases.levels import level_differences, scaled_gaps
from vmc.phases.ratios import ORDER, RATIO, with_correlation_ratios
from vmc.phases.scan import Family, Scan, with_exact_values
from vmc.phases.staircases import Staircase, staircases
from vmc.phases.transitions import USUAL_POWERS, Kind, Transition, transitions_of
from vmc.storage.best_energy import EXACT
from vmc.storage.folder import SUSCEPTIBILITY
from vmc.support.checks import Positive, pick, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import OF_FIXED_NODE, PURE
from vmc.sweeps.records import OWN_COLUMN, names_in
from vmc.sweeps.results import SweepResults, load_sweep

Names = Annotated[str | list[str], 'a name, such as "binder", or a list of names']

BINDER_ORDERS = {"binder": "mz2", "staggered_binder": "staggered_mz2"}
ALL_RATIOS, LEVELS, GAP, SECTORS = "correlation_ratio", "levels", "gap", "sectors"
# Unless they are asked for. More levels are those of a staircase, and fewer those of a gap.
MOST_LEVELS, FEWEST_SECTORS = 4, 3
NOTHING_FOUND = (
    "No curves cross by more than their errors, and there are too few sectors for m(h) or n(μ). "
    "Sweep a coupling across the transition on several sizes, and measure a Binder ratio or the "
    "correlations; or sweep the sectors too. A Python function has its size in a key L."
)


class Finding(NamedTuple):
    """The curves of one number and of any order parameter beside it, and what they show."""

    family: Family
    order: Family | None
    kind: Kind
    transitions: list[Transition]
    collapse: Collapse | None


@dataclasses.dataclass(frozen=True, repr=False)
class PhaseDiagram:
    """What a sweep shows along one coupling, whose key is `along`.

    transitions: each has its `coupling` and `error` at infinite size, and its `sightings` by size.
    collapses: each has the pairs `coupling`, `nu` and `two_beta_over_nu`, of a value and its error.
    staircases: m(h) or n(μ), each with its `steps` of (field, error, before, after).
    """

    along: str
    findings: list[Finding]
    staircases: list[Staircase]
    warnings: list[str]

    @property
    def transitions(self) -> list[Transition]:
        return [each for finding in self.findings for each in finding.transitions]

    @property
    def collapses(self) -> list[Collapse]:
        return [finding.collapse for finding in self.findings if finding.collapse]

    @property
    def is_empty(self) -> bool:
        return not (self.transitions or self.staircases)

    def summary(self) -> Table:
        """The contents of phase_diagram.json."""

        def plain(value: Any) -> Any:
            if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
                fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
                return {name: plain(each) for name, each in fields.items()}
            return list(map(plain, value)) if isinstance(value, list | tuple) else value

        names = "transitions", "collapses", "staircases", "warnings"
        return {name: plain(getattr(self, name)) for name in names}

    def __repr__(self) -> str:
        parts = [x for own in self.findings for x in (*own.transitions, own.collapse) if x]
        lines = [*map(str, [*parts, *self.staircases]), *(f"warning: {x}" for x in self.warnings)]
        return NOTHING_FOUND if self.is_empty else "\n".join(lines)


def phase_diagram(
    sweep: SweepResults | str | os.PathLike[str],
    of: str | Sequence[str] | None = None,
    *,
    along: str | None = None,
    order: str | None = None,
    power: float | None = None,
) -> PhaseDiagram:
    """Find the transitions of a sweep, their exponents, and m(h) or n(μ).

    It returns a `PhaseDiagram`. Only what stands out by two errors counts as a crossing or a peak.

    of: by default every Binder ratio, correlation ratio and fidelity susceptibility that was
        measured, and any levels and sectors that were swept. Or give "correlation_ratio", "levels",
        "sectors", "gap" for the crossings of L × gap, or the name of a measured number whose
        curves cross.
    along: the swept coupling. By default it is the one with the most values.
    order: the name of a squared order parameter to collapse beside the ratio, for 2β/ν.
    power: of 1/L, with which the crossings are taken to drift. By default 2.5 for ratios, and 2
        for levels and peaks.
    """
    results = sweep if isinstance(sweep, SweepResults) else load_sweep(sweep)
    of, power = validate("of", of, Names | None), validate("power", power, Positive | None)
    along = validate("along", along, str | None)
    scan = Scan(with_correlation_ratios(with_exact_values(results)), along)
    names = names_in(scan.results.finished)
    order = None if order is None else pick("order =", order, names)
    known = [
        *(x for x in names if not x.startswith((RATIO, ORDER))),
        ALL_RATIOS,
        LEVELS,
        GAP,
        SECTORS,
    ]
    asked = [
        pick("of =", x, dict.fromkeys(known)) for x in ([of] if isinstance(of, str) else of or [])
    ]
    usual = [x for x in names if x in BINDER_ORDERS or x.startswith(SUSCEPTIBILITY)]
    findings: list[Finding] = []
    for name in asked or [*usual, ALL_RATIOS, LEVELS, GAP]:
        levels_cross = any(x.transitions for x in findings if x.kind == "level crossing")
        if name == GAP and levels_cross and not asked:
            continue  # The lowest two are then not the same levels throughout.
        found = list(_findings(scan, name, order, power, is_asked=bool(asked)))
        if asked and name != SECTORS and not found:
            raise InputError(
                f"The finished runs of {results.path} give no curve of {name}. Sweep a coupling, "
                "and measure it, or for levels and a gap sweep two sectors too."
            )
        findings += found
    wants_steps = not asked or SECTORS in asked
    steps = list(staircases(scan, 2 if asked else FEWEST_SECTORS)) if wants_steps else []
    return PhaseDiagram(scan.along, findings, steps, _warnings(scan, findings))


def _findings(
    scan: Scan, name: str, order: str | None, power: float | None, is_asked: bool
) -> Iterator[Finding]:
    kind: Kind = "peak" if name.startswith(SUSCEPTIBILITY) else "crossing"
    most = math.inf if is_asked else MOST_LEVELS
    if name == LEVELS:
        kind = "level crossing"
        families = list(level_differences(scan, most))
    elif name == ALL_RATIOS:
        names = (x for x in names_in(scan.results.finished) if x.startswith(RATIO))
        names = (x for x in names if not x.endswith((PURE, OF_FIXED_NODE, OWN_COLUMN)))
        families = _distinct([family for each in names for family in scan.families(each)])
    else:
        families = list(scaled_gaps(scan, most) if name == GAP else scan.families(name))
    power = power or USUAL_POWERS[kind]
    for family in filter(lambda family: family.curves, families):
        transitions, beside, collapse = (
            [*transitions_of(family, kind, scan.along, power)],
            None,
            None,
        )
        if kind == "crossing" and len(transitions) == 1:
            usual = family.name.replace(RATIO, ORDER) if name == ALL_RATIOS else None
            orders = scan.families(order or BINDER_ORDERS.get(name, usual) or "")
            beside = next((each for each in orders if each.point == family.point), None)
            collapse = collapse_of(family, beside, transitions[0])
        yield Finding(family, beside, kind, transitions, collapse)


def _distinct(families: list[Family]) -> list[Family]:
    """Wave vectors that a symmetry relates give the same curves."""

    def key(family: Family) -> str:
        return repr([family.point, *(np.round(x.values, 9).tolist() for x in family.curves)])

    return list({key(family): family for family in families[::-1]}.values())[::-1]


def _warnings(scan: Scan, findings: list[Finding]) -> list[str]:
    results, warnings = scan.results, []
    if unfinished := len(results.rows) - len(results.finished):
        warnings.append(f"{unfinished} of the runs are not finished, and are left out.")
    trained = (row for row in results.finished if row["exact_energy"] is None)
    poor = sum(row["verdict"] not in (None, "converged") for row in trained)
    if poor and any(each.family.method != EXACT for each in findings if each.transitions):
        warnings.append(
            f"{poor} of the runs are not converged, which may move a transition by more than its "
            "error. Raise their effort."
        )
    return warnings
