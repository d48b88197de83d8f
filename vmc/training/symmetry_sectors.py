"""Which symmetry sector a stage trains in: by a theorem, diagonalisation, projection or trials."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.projection import Projection
from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks
from vmc.engine.race import TRIAL_STEPS, Entry, Round, race, trial
from vmc.engine.step import Stream, draw_batch, evaluate
from vmc.exact.diagonalization import is_quick
from vmc.exact.sector_choice import rank_sectors, sectors_holding
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.on_lattice import on_lattice
from vmc.support import activity
from vmc.support.devices import compiled
from vmc.support.errors import InputError
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.divergence import WINDOW
from vmc.training.plan import RunPlan
from vmc.training.progress import level_of, rough_excess
from vmc.training.state import RunState, enter_stage

RANKING_SAMPLES = 1024
# Trials of the ground state's sector: how many, and the share of the stage's steps that each takes.
MOST_TRIALS, TRIAL_SHARE = 3, 1 / 7
FEWEST_TRIAL_STEPS, TRIAL_SAMPLES_PER_PARAMETER = 12, 5
# On more sites, the lowest levels of the sectors lie closer than a state lies above any of them.
MOST_SITES_FOR_TRIALS = 64
# How far behind a sector may start, in units of the excess of the state that is projected.
REACH = 3

# Sectors with their energies, the lowest first.
Ranking = Sequence[tuple[float, Sector]]


def enter_best_sector(plan: RunPlan, index: int, before: RunState | None) -> RunState:
    """The run before a stage's first step, in the sector that is likeliest to hold its level."""
    symmetry = plan.symmetry(index)
    candidates = plan.sectors.candidates(plan.stages[index].network, symmetry)
    if sector := _certain_sector(plan, index, candidates):
        return enter_stage(plan, index, sector, before)
    if before is None:  # Ranking needs a state to project.
        before = enter_stage(plan, index, plan.sectors.symmetries.sector(symmetry), None)
    elif plan.symmetry(index - 1) == symmetry and (index > 1 or plan.stages[index].settings.model):
        return enter_stage(plan, index, before.sector, before, before.notes)
    # An excited state that was trained in one sector has no part in the others to rank them by.
    ranking: Ranking = []
    rivals, steps = candidates, max(min(plan.stages[index].settings.steps, TRIAL_STEPS), 1)
    if len(candidates) > 1 and not plan.lower:
        ranking = _ranking_by_projection(plan, candidates, before)
        steps = trial_steps(plan, index)
        rivals = _within_reach(plan, ranking, before) if steps else []
    reason = f"it gave the lowest projected energy at step {before.steps_done}"
    if len(rivals) > 1 and (trials := _trials(plan, index, rivals, before, steps)):
        ranking = [(energy, run.sector) for energy, run in trials]
        before, reason = trials[0].candidate, "it gave the lowest energy in short trials"
    sector = ranking[0][1] if ranking else candidates[0]
    level = "next level" if plan.lower else "ground state"
    doubt = _doubt(plan, index, ranking, reason)
    note = f"The sector {Symmetry.of(sector)} may not be the {level}'s: {doubt}"
    return enter_stage(plan, index, sector, before, notes=(note,))


def _certain_sector(plan: RunPlan, index: int, candidates: list[Sector]) -> Sector | None:
    """The sector that holds the level, if Perron–Frobenius or a quick diagonalisation tells."""
    sectors, symmetry = plan.sectors, plan.symmetry(index)
    if len(sectors.symmetries.refinements(symmetry)) == 1:
        return candidates[0]
    if sectors.is_positive and (holding := list(filter(sectors.signs.holds_rule, candidates))):
        return holding[0]
    if not (exact := plan.exact_state(index)):
        return None
    holding = sectors_holding(exact, candidates, sectors.projector.space)
    if not plan.lower:
        return holding[0] if holding else None
    # If a lower state mixes the sectors of a degenerate level, its partner does too.
    free = (sector for sector in holding if plan.lower.leaves_free(exact, sector))
    return next(free, sectors.symmetries.sector(symmetry))


def _ranking_by_projection(plan: RunPlan, sectors: list[Sector], run: RunState) -> Ranking:
    """The energy of the trained state's part in each sector."""
    step_plan, sampling = run.stage.step_plan, run.stage.sampling
    state, batches = run.state, []
    for index in range(math.ceil(RANKING_SAMPLES / sampling.samples)):
        discard = sampling.thermalization if index == 0 else 0
        batch, _, state = draw_batch(step_plan, state, Stream.RANKING, index, discard)
        batches.append(jax.device_get(batch))

    def at_image(element: int) -> np.ndarray:
        images = group.images(element, configs)
        parts = [evaluate(step_plan, state, part) for part in np.split(images, len(batches))]
        log_psi, energies = np.concatenate(parts, axis=1)
        return np.array([log_psi + 1j * group.angles(element, images), energies])

    def at_images(elements: np.ndarray) -> Any:
        psi, signs = state.psi, 1 - 2 * group.flips[elements]
        images = Projection(
            group.permutations[elements], signs, np.ones(len(signs)), psi.angles, group.particles
        )
        if psi.projection or psi.model.passes(images) == len(images):
            return np.stack([at_image(element) for element in elements], axis=1)
        psi = dataclasses.replace(psi, angles=None, projection=images)
        return _in_one_pass(on_lattice(plan.hamiltonian).traceless_elements, psi, configs)  # type: ignore[union-attr]

    configs = np.concatenate([batch.configs for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches])
    own, group = run.sector, run.sector.group
    if len(own.members) == 1:
        own = plan.sectors.projector.own_sector(plan.stages[run.stage_index].network)
    return rank_sectors(sectors, own, weights, at_images)


@compiled
def _in_one_pass(table: MatrixElements, psi: Wavefunction, configs: Array) -> Array:
    """log Uψ and its local energies for each U of a projection, if a pass gives all the images."""

    def of_chunk(chunk: Array) -> Array:
        neighbours, elements = table.neighbours(chunk)
        logs = map_chunks(psi.log_terms, jax.lax.collapse(neighbours, 0, 2), psi.chunk_size)
        logs = logs.reshape(*elements.shape, -1)
        energies = (elements[..., None] * jnp.exp(logs - logs[:, :1])).sum(axis=1)
        return jnp.stack([logs[:, 0], energies], axis=1)

    rows = max(psi.chunk_size // (len(table.moves) + 1), 1)
    return jnp.moveaxis(map_chunks(of_chunk, configs, rows), 0, -1)


def trial_steps(plan: RunPlan, index: int) -> int:
    """Of each sector's trial before a stage, or 0 if so few could not tell the sectors apart."""
    prepared = plan.stages[index].prepared
    steps = round(TRIAL_SHARE * plan.stages[index].settings.steps)
    needed = TRIAL_SAMPLES_PER_PARAMETER * prepared.parameter_count
    is_enough = steps >= FEWEST_TRIAL_STEPS and steps * prepared.sampling.samples >= needed
    return steps if is_enough and plan.hamiltonian.n_sites <= MOST_SITES_FOR_TRIALS else 0


def likely_trials(plan: RunPlan, index: int) -> int:
    """How many sectors to expect trials of before a stage. There may be none, or one more."""
    is_open = "auto" in plan.symmetry(index).asked.values()
    is_new = index == 0 or plan.symmetry(index - 1) != plan.symmetry(index)
    is_certain = plan.sectors.is_positive or is_quick(plan.hamiltonian)
    return (MOST_TRIALS - 1) * (
        is_open and is_new and not is_certain and trial_steps(plan, index) > 0
    )


def _within_reach(plan: RunPlan, ranking: Ranking, before: RunState) -> list[Sector]:
    """Those that training may yet bring lowest.

    A state that was trained near one sector has only a poor part in the others.
    """
    reach = REACH * rough_excess(plan.hamiltonian, level_of(before.stage_history[-WINDOW:]))
    return [sector for energy, sector in ranking[:MOST_TRIALS] if energy - ranking[0][0] < reach]


def _trials(
    plan: RunPlan, index: int, sectors: list[Sector], before: RunState, steps: int
) -> list[Entry[RunState]]:
    """The state after a short trial in each sector, the lowest first."""

    def tried(sectors: list[Sector]) -> list[Entry[RunState]]:
        entries = []
        for sector in sectors:
            activity.doing(f"trying the sector {Symmetry.of(sector)}")
            with contextlib.suppress(InputError):  # Nothing is left of the model there.
                start = enter_stage(plan, index, sector, before)
                stage = start.stage.with_step(objective=plan.objective())
                state, energy = trial(stage, start.state, steps)
                if math.isfinite(energy):
                    entries.append(Entry(energy, start._replace(state=state)))
        return entries

    return race(sectors, [Round(tried)])  # type: ignore[arg-type]


def _doubt(plan: RunPlan, index: int, ranking: Ranking, reason: str) -> str:
    """Why a sector was taken that is not certain to be the right one."""
    if plan.exact_state(index):
        return "diagonalisation finds that in a sector which this model cannot reach."
    if not ranking:
        return "it is the only one that this model reaches. Name it to confirm."
    if len(ranking) > 1:
        (lowest, _), (second, rival) = ranking[:2]
        reason += f". Next, higher by {second - lowest:.2g}, was {Symmetry.of(rival)}"
    return f"{reason}. Name sectors under [symmetry] to compare them."
