"""The stage that each effort takes. A higher effort goes on from where a lower one has ended."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from vmc.engine.stages import Stage
from vmc.families.budgets import Budget
from vmc.families.costs import MEASURING_SHARE
from vmc.families.family import Family
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.optimizers.pace import Adapted
from vmc.optimizers.settings import SPRING
from vmc.sampling.settings import MAX_FINAL_SAMPLES, Metropolis, SampleCounts
from vmc.support.efforts import Level
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

# The first shift. A parameter that n places share has an entry of S that is n times as large.
SHIFT_PER_COPY = 3e-3
# However costly the model, a stage takes this much, or it would learn nothing.
FEWEST_STEPS, FEWEST_SAMPLES = 30, 128
# With fewer samples for each parameter, a stage is all descent, which adapting would only slow.
SAMPLES_TO_ADAPT = 10
FEWEST_FINAL, MOST_FINAL = 2**11, 2**17
# Sweeps for a state that starts from a mean field, whose chains settle quickly.
THERMALIZATION = 10
PROJECTIONS = [
    ["momentum", "point_group", "spin_inversion"],
    ["momentum", "point_group"],
    ["momentum", "spin_inversion"],
    ["momentum"],
    ["spin_inversion"],
]
# Of a model with no schedule: its steps at normal effort, and the others against that.
MOST_PLAIN_STEPS, FEWEST_PLAIN_STEPS = 1000, 300
QUICK_SHARE, HIGH_STEPS, HIGH_SAMPLES = 0.3, 2, 4
# A polarised or an empty state leaves nothing to learn. These only fill the log.
STEPS_FOR_ONE_STATE = 10
# The hidden units that all steps of a projected run should evaluate for their Jacobians.
UNITS_PER_RUN = 10**8


class ScheduledFamily(Family):
    """A family whose stages are sized by its cost: the projection, then the samples and steps."""

    # The bounds on its first shift, and what then adapts.
    shifts: ClassVar[tuple[float, float]] = (0.02, 0.1)
    adapts: ClassVar[tuple[Adapted, ...]] = ("learning_rate", "diag_shift")

    @property
    def is_scheduled(self) -> bool:
        return True

    def projection_budget(self, hamiltonian: Any, effort: Level) -> Budget | None:
        """What limits a stage's projection. A state that is yet to be trained knows no sector."""
        return None if effort == "quick" else self.budget(hamiltonian, effort)

    def projections(self, hamiltonian: Any) -> list[list[str]]:
        """The sets of symmetries that it may be projected on, the largest first."""
        return PROJECTIONS

    def chains(self, hamiltonian: Any) -> Metropolis:
        """The sampler, but for its counts."""
        return Metropolis()

    def translation_count(self, hamiltonian: Any) -> int:
        """How many translations leave the model as it is."""
        return self.copy_count(hamiltonian)

    def stage_for(self, hamiltonian: Any, effort: Level) -> Stage:
        budget = self.budget(hamiltonian, effort)
        changes = self.enlarged(hamiltonian, budget)
        larger = dataclasses.replace(self, **changes)
        before = self.projection_budget(hamiltonian, "normal") if effort == "high" else None
        symmetry, seconds = larger.largest_projection(
            hamiltonian,
            larger.projection_budget(hamiltonian, effort),
            kept=self.largest_projection(hamiltonian, before)[0].asked,
        )
        total = budget.training / seconds
        samples = _rounded(total / budget.steps, 2 * FEWEST_SAMPLES, budget.samples)
        samples = samples if total >= FEWEST_STEPS * samples else FEWEST_SAMPLES
        counts = {"samples": samples, "final_samples": final_samples(budget, seconds)}
        steps = int(np.clip(round(total / samples, -1), FEWEST_STEPS, budget.steps))
        optimizer = larger.optimizer_for(hamiltonian, effort)
        cost = larger.cost(hamiltonian) or larger.own_cost(hamiltonian)
        if cost and total < SAMPLES_TO_ADAPT * cost.parameters:
            optimizer = dataclasses.replace(optimizer, adapts=None, schedule="cosine")
        return Stage(
            steps=steps,
            sampler=dataclasses.replace(self.chains(hamiltonian), **counts),  # type: ignore[arg-type]
            optimizer=optimizer,
            symmetry=symmetry,
            model=changes or None,
        )

    def optimizer_for(self, hamiltonian: Any, effort: Level) -> SPRING:
        budget = self.budget(hamiltonian, effort)
        shift = float(np.clip(SHIFT_PER_COPY * self.copy_count(hamiltonian), *self.shifts))
        return SPRING(
            momentum=budget.momentum,
            diag_shift=round(budget.shift_share * shift, 4),
            schedule="plateau" if self.adapts else "cosine",
            adapts=list(self.adapts) or None,
        )

    def largest_projection(
        self, hamiltonian: Any, budget: Budget | None, kept: Collection[str] = ()
    ) -> tuple[Symmetry, float]:
        """The one that leaves it enough samples, and the seconds that a sample then takes.

        kept: the symmetries of an earlier stage. Without them, its state would be lost.
        """
        cost = self.cost(hamiltonian) or self.own_cost(hamiltonian)
        assert cost
        symmetry, images = Symmetry(), 1
        if budget:
            own = self.translation_count(hamiltonian)
            for keys in reversed(self.projections(hamiltonian)):
                count = _order(hamiltonian, tuple(keys)) // (own if "momentum" in keys else 1)
                is_affordable = cost.per_sample(count) * budget.least_total <= budget.training
                if count > images and (is_affordable or set(keys) == set(kept)):
                    symmetry, images = Symmetry.open_in(keys), count
        return symmetry, cost.per_sample(images)


@functools.lru_cache(maxsize=16)
def _order(hamiltonian: LatticeHamiltonian, keys: tuple[str, ...]) -> int:
    """Of the largest sector. In a cubic group that has only a third of the operations."""
    symmetry = Symmetry.open_in(keys)
    with contextlib.suppress(InputError):  # The group is too large to list.
        sectors = Symmetries(hamiltonian, [symmetry]).refinements(symmetry)
        return max(len(sector.members) for sector in sectors)
    return 0


def _rounded(count: float, fewest: int, most: int) -> int:
    """To a multiple of the fewest, within these bounds."""
    return int(np.clip(round(count / fewest) * fewest, fewest, most))


def final_samples(budget: Budget, seconds: float) -> int:
    return _rounded(budget.measuring / (MEASURING_SHARE * seconds), FEWEST_FINAL, MOST_FINAL)


def jacobian_units(hamiltonian: AnyHamiltonian, images: int) -> int:
    """The hidden units behind a projected step's Jacobian, at one for each site."""
    configs = min(Metropolis.samples * images, hamiltonian.space.dimension)
    return int(configs) * hamiltonian.space.n_sites


def _plain_steps(hamiltonian: AnyHamiltonian, images: int) -> int:
    if hamiltonian.space.dimension == 1:
        return STEPS_FOR_ONE_STATE
    if images == 1:
        return MOST_PLAIN_STEPS
    affordable = round(UNITS_PER_RUN // jacobian_units(hamiltonian, images), -2)
    return min(max(affordable, FEWEST_PLAIN_STEPS), MOST_PLAIN_STEPS)


def with_more_samples(sampler: Any, factor: int) -> Any:
    sampler = sampler or SampleCounts()
    counts = {key: vars(sampler).get(key) for key in ("samples", "final_samples", "chains")}
    if isinstance(sampler, SampleCounts):
        counts["samples"] = sampler.samples or Metropolis.samples
    more = {key: min(factor * count, MAX_FINAL_SAMPLES) for key, count in counts.items() if count}
    return dataclasses.replace(sampler, **more)


def plain_stage(last: Stage, hamiltonian: AnyHamiltonian, images: int, effort: Level) -> Stage:
    """For a model with no schedule: a stage like the last, or a longer one with more samples."""
    steps = _plain_steps(hamiltonian, images)
    if effort != "high":
        share = QUICK_SHARE if effort == "quick" else 1
        return dataclasses.replace(last, steps=round(share * steps), model=None)
    sampler = with_more_samples(last.sampler, HIGH_SAMPLES)
    return dataclasses.replace(last, steps=HIGH_STEPS * steps, sampler=sampler, model=None)
