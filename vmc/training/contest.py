"""The race among wavefunctions. Each entrant trains by its own plan, and the higher ones drop out.

The winner's steps are the first ones of the run itself, which so need not take them again.
"""

import contextlib
import dataclasses
import functools
import json
import math
from typing import NamedTuple

import numpy as np

from vmc.engine.blocks import LogRow
from vmc.engine.race import Entry, Round, race
from vmc.families.catalogue import entrants_for
from vmc.families.family import Family
from vmc.families.schedule import FEWEST_STEPS
from vmc.support import activity
from vmc.support.errors import InputError, RunError
from vmc.support.formatting import with_error
from vmc.training.driver import TrainingDriver
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.progress import Level, level_of, stage_seconds
from vmc.training.request import RunRequest
from vmc.training.state import RunState

# For each round: the share of its first stage that a rival has then taken, and how many enter.
ROUNDS = [(0.25, None), (0.5, 2), (1.0, 1)]
RANKING = "a race has chosen the model, and ranks them so:"
# Of a round. Its last third must give a mean and an error.
SHORTEST_ROUND = 10
# In errors of the difference.
CLEAR = 2.5
# Of H, in units of the energy scale. No step leads away from such a state.
EIGENSTATE_SPREAD = 1e-4
UNTRIED = Level(math.inf, 0, math.inf)


class _Entrant(NamedTuple):
    """run: None before its first step. level: that of the last third of its steps."""

    driver: TrainingDriver
    run: RunState | None = None
    level: Level = UNTRIED
    fall: float = 0.0

    @property
    def steps_done(self) -> int:
        return self.run.steps_done if self.run else 0

    @property
    def phase_name(self) -> str | None:
        return self.driver.plan.family.phase_name(self.driver.plan.hamiltonian)

    @property
    def name(self) -> str:
        kind = f'kind = "{self.driver.plan.family.kind}"'
        return f"{kind} with {self.phase_name}" if self.phase_name else kind

    @property
    def is_eigenstate(self) -> bool:
        spread = EIGENSTATE_SPREAD * self.driver.plan.hamiltonian.energy_scale
        return self.level.variance < spread**2

    @property
    def lowest_hope(self) -> float:
        """Where it might yet end: as far down again as it has lately fallen."""
        return self.level.energy - max(self.fall, 0) - CLEAR * self.level.error

    def trained(self, share: float) -> "_Entrant":
        """After this share of its first stage. One that fails has lost."""
        whole = self.driver.plan.stages[0].prepared.end
        steps = min(max(math.ceil(share * whole), SHORTEST_ROUND), whole)
        try:
            run = self.run or self.driver.init()
            while run.steps_done < steps and not self.is_eigenstate:
                activity.doing(f"trying {self.name}")
                run = self.driver.step(run, most=steps - run.steps_done)
        except (InputError, RunError):
            return self._replace(run=None, level=UNTRIED)
        before, level = map(level_of, _last_thirds(run.history))
        return self._replace(run=run, level=level, fall=before.energy - level.energy)

    @property
    def line(self) -> str:
        energy = with_error(self.level.energy, self.level.error)
        return f"{energy} after {self.steps_done} steps of {self.name}"


def _last_thirds(rows: list[LogRow]) -> tuple[list[LogRow], list[LogRow]]:
    third = len(rows) // 3
    return rows[-2 * third : -third], rows[-third:]


class Outcome(NamedTuple):
    """head_start: the run after the steps that it has taken in a race.

    seconds: of one core, that the others have taken.
    """

    plan: RunPlan
    head_start: RunState | None = None
    seconds: float = 0.0


def raced(request: RunRequest, favourite: RunPlan) -> Outcome:
    """favourite: the plan that the request gets with no race."""
    is_long_enough = favourite.stages[0].prepared.end >= FEWEST_STEPS
    if not (is_long_enough and (rivals := entrants_for(favourite.hamiltonian))):
        return Outcome(favourite)
    first = _Entrant(TrainingDriver(favourite)).trained(ROUNDS[0][0])
    entrants = list[_Entrant]()
    for rival in rivals:
        if rival.energy < first.level.energy + first.level.error:
            with contextlib.suppress(InputError):  # It does not suit the user's settings.
                asked = dataclasses.replace(
                    request, model=rival.family, sign_rule=rival.sign_rule, reasons=(RANKING,)
                )
                entrants.append(_Entrant(TrainingDriver(plan_run(asked))))
    if not entrants:
        return Outcome(favourite, first.run)
    latest = {first.driver: first}

    def compare(share: float, rivals: list[_Entrant]) -> list[Entry[_Entrant]]:
        """The favourite stays to the end, as it is often one that starts slowly and ends low."""
        if not rivals:
            return []
        both = [each.trained(share) for each in (latest[first.driver], *rivals)]
        latest.update({each.driver: each for each in both})
        leader = min(each.level.energy + CLEAR * each.level.error for each in both)
        return [Entry(x.level.energy, x) for x in both[1:] if x.run and x.lowest_hope <= leader]

    rounds = [Round(functools.partial(compare, share), kept) for share, kept in ROUNDS]
    finalists = [entry.candidate for entry in race(entrants, rounds)]
    finalists = sorted([latest[first.driver], *finalists], key=lambda each: each.level.energy)
    if not finalists[0].run:
        return Outcome(favourite)  # Its own run will say what went wrong.
    winner = finalists[0]
    losers = [each for each in latest.values() if each.run and each.driver is not winner.driver]
    seconds = sum(stage_seconds(each.driver.plan, 0, each.steps_done) for each in losers)
    plan = _with_ranking(winner, losers)
    if winner.is_eigenstate and request.steps is None:  # Further stages could gain nothing.
        shorter = dataclasses.replace(plan.request, stages=plan.request.stages[:1])
        plan = RunPlan.of(shorter, plan.sectors, None)
    return Outcome(plan, winner.run, seconds)


def _with_ranking(winner: _Entrant, losers: list[_Entrant]) -> RunPlan:
    plan, losers = winner.driver.plan, sorted(losers, key=lambda each: each.level.energy)
    lines = [f"  {place}. {each.line}" for place, each in enumerate([winner, *losers], 1)]
    notes = [
        f"Two phases ended the race too close to tell which is lower: {winner.line}, and "
        f"{each.line}. The run went on with the first. To compare them, run the second with "
        f"{_keys(each.driver.plan.family)} under [ansatz]."
        for each in losers
        if each.phase_name and winner.phase_name and not each.is_eigenstate
        if _are_close(winner.level, each.level)
    ]
    return plan.with_findings(reasons=(RANKING, *lines), notes=(*plan.request.notes, *notes[:1]))


def _are_close(one: Level, other: Level) -> bool:
    return abs(one.energy - other.energy) < CLEAR * float(np.hypot(one.error, other.error))


def _keys(family: Family) -> str:
    keys = {key: value for key, value in family.table.items() if key != "factors"}
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
