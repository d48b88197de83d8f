"""The stages that each effort takes. A higher effort goes on from where a lower one has ended."""

import contextlib
import dataclasses
import functools
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from vmc.engine.stages import Stage
from vmc.exact.diagonalization import is_quick
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian, of_fermions
from vmc.operators.protocol import AnyHamiltonian, MoveChoice
from vmc.optimizers.settings import SPRING, SR
from vmc.presets import cells, costs
from vmc.presets.fermions import choice
from vmc.presets.fermions.networks import DETERMINANT_KINDS
from vmc.presets.networks import PAIR_KINDS, SIGNED_KINDS
from vmc.sampling.settings import Direct, Metropolis, SampleCounts
from vmc.support.errors import InputError
from vmc.support.tables import Table, without_none
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

Effort = Literal["quick", "normal", "high"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class Budget(NamedTuple):
    """Of one stage.

    training, measuring: seconds of one core, by `costs`.
    samples: the fewest over all steps, which limits the images of a projection.
    steps, most_samples: the most of a stage, and of a step.
    shift_share: of the usual diagonal shift. A new factor learns only under a small one.
    """

    training: float
    measuring: float
    samples: int
    steps: int
    most_samples: int
    momentum: float
    shift_share: float = 1.0


BUDGETS: dict[Effort, Budget] = {
    "quick": Budget(35, 8, 64_000, 250, 1024, 0.8),
    "normal": Budget(100, 25, 20_000, 150, 1024, 0.8),
    "high": Budget(1900, 120, 200_000, 800, 2048, 0.9, 0.15),
}
# Backflow learns with many short steps. Here `samples` is for each site.
FERMION_BUDGETS: dict[Effort, Budget] = {
    "quick": Budget(40, 8, 1500, 150, 256, 0.8),
    "normal": Budget(130, 30, 1500, 300, 1024, 0.8),
    "high": Budget(1900, 120, 6000, 1000, 2048, 0.9, 0.3),
}
# In units of one over the energy scale.
PARTICLE_RATE, PARTICLE_SHIFTS = 0.25, (0.003, 0.02)
FREE_STEPS, FREE_SAMPLES, FREE_FINAL_SAMPLES = 5, 64, 2**11
FEWEST_STEPS, FEWEST_SAMPLES = 30, 128
FEWEST_FINAL, MOST_FINAL = 2**11, 2**17
THERMALIZATION = 10
FACTOR_ALPHA = 2.0
# A parameter that n places share has an entry of S that is n times as large.
SHIFT_PER_COPY, SHIFTS = 3e-3, (0.02, 0.1)

BONDS = (16, 24, 32, 48, 64, 96, 128, 192, 256)
LARGEST_BONDS: dict[Effort, int] = {"quick": 48, "normal": 128, "high": 256}
# DMRG has converged, so a few gentle steps are enough to show that nothing is left to gain.
POLISHING_STEPS, POLISHING_SHIFT = 20, 0.1

# Against a run of one stage at normal effort.
QUICK_SHARE, HIGH_STEPS, HIGH_SAMPLES = 0.3, 2, 4

CLIMBING_KINDS = (*PAIR_KINDS, *DETERMINANT_KINDS, "symmetric_rbm")
PROJECTIONS = [
    ["momentum", "point_group", "spin_inversion"],
    ["momentum", "point_group"],
    ["momentum", "spin_inversion"],
    ["momentum"],
    ["spin_inversion"],
]
WITHOUT_MOMENTUM = [["point_group", "spin_inversion"], ["point_group"], ["spin_inversion"]]


def has_ladder(table: Table) -> bool:
    """Whether a model of this kind gets these stages however it was asked for."""
    return table.get("kind") in SIGNED_KINDS


def bond_for(hamiltonian: Hamiltonian, effort: Effort) -> int:
    """The largest whose sweeps fit the budget."""
    seconds, largest = BUDGETS[effort].training, LARGEST_BONDS[effort]
    fitting = [x for x in BONDS if x <= largest and costs.dmrg_seconds(hamiltonian, x) <= seconds]
    return max(fitting, default=BONDS[0])


def _budget(hamiltonian: Hamiltonian, table: Table, effort: Effort) -> Budget:
    if table["kind"] not in DETERMINANT_KINDS:
        return BUDGETS[effort]
    budget = FERMION_BUDGETS[effort]
    return budget._replace(samples=budget.samples * hamiltonian.n_sites)


def rung(hamiltonian: Hamiltonian, table: Table, effort: Effort) -> Stage:
    """The stage that brings a model with these keys to an effort, from the one below."""
    if table["kind"] == "mps":
        return _polish(hamiltonian, table, effort)
    if starts_exact(hamiltonian, table):
        sampler = Metropolis(
            samples=FREE_SAMPLES, final_samples=FREE_FINAL_SAMPLES, thermalization=THERMALIZATION
        )
        return Stage(steps=FREE_STEPS, sampler=sampler, optimizer=SR(), symmetry=Symmetry())
    budget = _budget(hamiltonian, table, effort)
    changes = growth(hamiltonian, table) if effort == "high" else {}
    table = table | changes
    symmetry, seconds = _largest_projection(hamiltonian, table, effort)
    total = budget.training / seconds
    samples = _rounded(total / budget.steps, 2 * FEWEST_SAMPLES, budget.most_samples)
    samples = samples if total >= FEWEST_STEPS * samples else FEWEST_SAMPLES
    steps = int(np.clip(round(total / samples, -1), FEWEST_STEPS, budget.steps))
    sampler = Metropolis(samples=samples, final_samples=_final_samples(budget, seconds))
    is_determinant = table["kind"] in DETERMINANT_KINDS
    if table["kind"] in PAIR_KINDS or is_determinant:
        moves = "auto" if is_determinant else pair_moves(hamiltonian)
        sampler = dataclasses.replace(sampler, moves=moves, thermalization=THERMALIZATION)
    of_particles = isinstance(hamiltonian, ParticleHamiltonian)
    shift = SHIFT_PER_COPY * costs.copy_count(hamiltonian, table)
    shift = float(np.clip(shift, *(PARTICLE_SHIFTS if of_particles else SHIFTS)))
    optimizer = SPRING(
        momentum=budget.momentum,
        diag_shift=round(budget.shift_share * shift, 3),
        learning_rate=PARTICLE_RATE / hamiltonian.energy_scale if of_particles else None,
    )
    return Stage(
        steps=steps, sampler=sampler, optimizer=optimizer, symmetry=symmetry, model=changes or None
    )


def starts_exact(hamiltonian: AnyHamiltonian, table: Table) -> bool:
    """Whether a model's first state is the ground state already, as for free fermions."""
    fermions = of_fermions(hamiltonian)
    is_plain = table.get("kind") == "slater" and table.get("start") == "mean_field"
    return bool(fermions and fermions.is_free and is_plain)


def _largest_projection(
    hamiltonian: Hamiltonian, table: Table, effort: Effort
) -> tuple[Symmetry, float]:
    """The one that leaves a model enough samples, and the seconds that a sample then takes."""
    budget = _budget(hamiltonian, table, effort)
    cost = costs.cost_of(hamiltonian, table) or costs.cost_of(hamiltonian, table | {"factors": []})
    assert cost
    symmetry, images = Symmetry(), 1
    # This RBM is the default where the signs are known, and so is the sector before any training.
    has_sector = effort != "quick" or table["kind"] == "symmetric_rbm"
    if table["kind"] in DETERMINANT_KINDS and is_quick(hamiltonian):
        # Diagonalisation tells the sector, so each stage takes the same projection.
        has_sector, budget = (
            True,
            _budget(hamiltonian, table, max(effort, "normal", key=EFFORTS.index)),
        )
    for keys, count in _projections(hamiltonian, table) if has_sector else []:
        if count > images and cost.per_sample(count) * budget.samples <= budget.training:
            symmetry, images = Symmetry.open_in(keys), count
    return symmetry, cost.per_sample(images)


def pair_moves(hamiltonian: Hamiltonian) -> MoveChoice:
    """Plain exchanges where they are enough, as a pair state sweeps those in one kernel."""
    return "auto" if hamiltonian.space.total_sz is None else "exchange"


def with_given(own: Stage, given: Stage) -> Stage:
    """One of these stages with the user's settings, whose open ones it fills in."""
    sampler, optimizer = given.sampler, given.optimizer
    if isinstance(sampler, SampleCounts):
        sampler = dataclasses.replace(own.sampler, **without_none(vars(sampler)))  # type: ignore[type-var]
    elif isinstance(sampler, Metropolis):
        sampler = _filled(sampler, own.sampler, "final_samples", "moves")
    if isinstance(optimizer, SR):
        rate = ["learning_rate"] if optimizer.optax == "sgd" else []
        optimizer = _filled(optimizer, own.optimizer, "diag_shift", *rate)
    return Stage(
        steps=own.steps, sampler=sampler, optimizer=optimizer, symmetry=given.symmetry
    ).over(own)


def _filled(given: Any, own: Any, *names: str) -> Any:
    left_open = [name for name in names if getattr(given, name) in (None, "auto")]
    return dataclasses.replace(given, **{k: v for k, v in vars(own).items() if k in left_open})


def _polish(hamiltonian: Hamiltonian, table: Table, effort: Effort) -> Stage:
    cost = costs.cost_of(hamiltonian, table | {"factors": []})
    assert cost
    counts = SampleCounts(
        samples=256, final_samples=_final_samples(BUDGETS[effort], cost.per_sample(1))
    )
    optimizer = SR(diag_shift=POLISHING_SHIFT, learning_rate=0.03 / hamiltonian.energy_scale)
    return Stage(steps=POLISHING_STEPS, sampler=counts, optimizer=optimizer, symmetry=Symmetry())


def growth(hamiltonian: Hamiltonian, table: Table) -> Table:
    """An RBM's cell is doubled, or if it is padded, it gains a Jastrow factor for the edges.

    A pair state that has only a Jastrow factor gains a larger cell, an RBM, or both. Under a
    projection the cell gains far more, so it comes first.
    """
    if table["kind"] in DETERMINANT_KINDS:
        return choice.growth(cast(ParticleHamiltonian, hamiltonian), table)
    factors = table.get("factors", [])
    if table.get("padded"):
        return {} if factors else {"factors": [{"kind": "jastrow"}]}
    if table["kind"] == "symmetric_rbm" and table.get("cell") == cells.own_cell(hamiltonian):
        return without_none({"cell": cells.doubled_cell(hamiltonian)})
    if table["kind"] not in PAIR_KINDS or [each["kind"] for each in factors] != ["jastrow"]:
        return {}

    def symmetries_with(changes: Table) -> set[str]:
        return set(_largest_projection(hamiltonian, table | changes, "high")[0].asked)

    enlarged = ({"cell": cell} for cell in cells.larger(hamiltonian.crystal, table.get("cell")))
    larger = next((x for x in enlarged if symmetries_with(x) >= {"momentum", "point_group"}), {})
    both = larger | {"factors": [*factors, _rbm_factor(hamiltonian, table | larger)]}
    return larger if larger and symmetries_with(both) != symmetries_with(larger) else both


def _rbm_factor(hamiltonian: Hamiltonian, table: Table) -> Table:
    if "cell" in table:
        return {"kind": "symmetric_rbm", "cell": table["cell"], "alpha": FACTOR_ALPHA}
    if cells.is_uniform(hamiltonian):
        return {"kind": "symmetric_rbm", "padded": True, "alpha": FACTOR_ALPHA}
    return {"kind": "rbm", "alpha": FACTOR_ALPHA}


def _projections(hamiltonian: Hamiltonian, table: Table) -> list[tuple[list[str], int]]:
    """Sets of symmetries, and the images that each takes beyond the model's own translations."""
    own, found = costs.translation_count(hamiltonian, table), []
    is_even = table["kind"] == "symmetric_rbm" and not table["bias"]
    projections = PROJECTIONS
    if table["kind"] in DETERMINANT_KINDS:  # One that shares a cell has a momentum of its own.
        projections = WITHOUT_MOMENTUM if own > 1 else PROJECTIONS + WITHOUT_MOMENTUM
    for keys in projections[::-1]:
        if is_even and "spin_inversion" in keys:
            continue
        with contextlib.suppress(InputError):  # The group is too large to list.
            order = _order(hamiltonian, tuple(keys))
            found.append((keys, max(order // own, 1) if "momentum" in keys else order))
    return found


@functools.lru_cache(maxsize=16)
def _order(hamiltonian: Hamiltonian, keys: tuple[str, ...]) -> int:
    """Of the largest sector. In a cubic group that has only a third of the operations."""
    symmetry = Symmetry.open_in(keys)
    sectors = Symmetries(hamiltonian, [symmetry]).refinements(symmetry)
    return max(len(sector.members) for sector in sectors)


def _rounded(count: float, fewest: int, most: int) -> int:
    """To a multiple of the fewest, within these bounds."""
    return int(np.clip(round(count / fewest) * fewest, fewest, most))


def _final_samples(budget: Budget, seconds: float) -> int:
    return _rounded(budget.measuring / (costs.MEASURING_SHARE * seconds), FEWEST_FINAL, MOST_FINAL)


def plain_rung(last: Stage, steps: int, effort: Effort) -> Stage:
    """For any other model: a stage like the last, or a longer one with more samples.

    steps: those of a run at normal effort.
    """
    if effort != "high":
        share = QUICK_SHARE if effort == "quick" else 1
        return dataclasses.replace(last, steps=round(share * steps), model=None)
    sampler = last.sampler or SampleCounts()
    if isinstance(sampler, Metropolis | Direct | SampleCounts):
        names = {"samples", "final_samples", "chains"} & vars(sampler).keys()
        more = {name: HIGH_SAMPLES * count for name in names if (count := getattr(sampler, name))}
        sampler = dataclasses.replace(sampler, **more)
    return dataclasses.replace(last, steps=HIGH_STEPS * steps, sampler=sampler, model=None)
