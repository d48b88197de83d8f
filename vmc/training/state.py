"""Where a run stands, and the way from one stage into the next."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from ansatz.core.wavefunction import Wavefunction
from vmc.engine.prepared_stage import Leg
from vmc.engine.step import RANKING, State, evaluate, measure
from vmc.exact.product_states import starting_amplitudes
from vmc.exact.sector_choice import rank_sectors
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.strategy.trials import TRIAL_STEPS, trial
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import InputError
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.divergence import STEP_FACTOR, Rollback, Row
from vmc.training.plan import Job

RANKING_SAMPLES = 1024
PROBED_CONFIGS = 16
STATE_PREFIXES = ("", "older/", "newer/")


class Progress(NamedTuple):
    """All that a checkpoint holds.

    notes: warnings about the choice of the stage's sector.
    anchors: the states at the ends of the last two sound windows, the older first.
    """

    stage: int
    sector: Sector
    notes: tuple[str, ...]
    leg: Leg
    state: State
    history: list[Row]
    anchors: tuple[State, State]
    rollbacks: tuple[Rollback, ...]

    @property
    def retries(self) -> int:
        """The rollbacks in this stage."""
        return sum(rollback.stage == self.stage for rollback in self.rollbacks)

    def with_rollbacks(self, rollbacks: tuple[Rollback, ...]) -> "Progress":
        progress = self._replace(rollbacks=rollbacks)
        if not progress.retries:
            return progress
        return progress._replace(leg=self.leg.damped(STEP_FACTOR**progress.retries))


def as_checkpoint(progress: Progress) -> bytes:
    record = {key: getattr(progress, key) for key in ("stage", "notes", "history", "rollbacks")}
    trees = dict(zip(STATE_PREFIXES, (progress.state, *progress.anchors), strict=True))
    return encode(trees, record | {"sector": Symmetry.of(progress.sector).asked})


def stored_sector(job: Job, checkpoint: Checkpoint) -> Sector:
    return job.sector(Symmetry(**checkpoint.record["sector"]))


def resume(job: Job, checkpoint: Checkpoint) -> Progress:
    """The inverse of `as_checkpoint`, for a job that was built on that checkpoint."""
    record, sector = checkpoint.record, stored_sector(job, checkpoint)
    leg = job.leg(record["stage"], sector).tabulating(sector)
    like = leg.first_state(job.seed, job.params)
    state, older, newer = (
        replicated(checkpoint.restored(like, prefix), leg.plan.mesh) for prefix in STATE_PREFIXES
    )
    notes, history = tuple(record["notes"]), list(record["history"])
    progress = Progress(record["stage"], sector, notes, leg, state, history, (older, newer), ())
    return progress.with_rollbacks(tuple(map(Rollback._make, record["rollbacks"])))


def begin(job: Job) -> Progress:
    """The first stage, before its first step."""
    if job.lower:
        job.lower.check()
    if sector := job.certain_sector(0):
        return _entered(job, 0, sector, (), None)
    named = job.sector(job.stages[0].symmetry or Symmetry())
    return enter(job, 0, _entered(job, 0, named, (), None))


def enter(job: Job, index: int, before: Progress) -> Progress:
    """A stage, from the state that the one before has reached."""
    if sector := job.certain_sector(index):
        return _entered(job, index, sector, (), before)
    sectors = job.candidates(index)
    if job.lower and len(sectors) > 1:
        ranking = _ranking_by_trials(job, index, sectors, before)
    else:
        ranking = _ranking(sectors, before) if len(sectors) > 1 else []
    sector = ranking[0][1] if ranking else sectors[0]
    level = "next level" if job.lower else "ground state"
    note = f"The sector {Symmetry.of(sector)} may not be the {level}'s: "
    if job.exact_state(index):
        note += "diagonalisation finds that in a sector which this model cannot reach."
    elif not ranking:
        note += "it is the only one that this model reaches. Name it to confirm."
    else:
        if job.lower:
            note += "it gave the lowest energy in short trials. "
        else:
            note += f"it gave the lowest projected energy at step {len(before.history)}. "
        for energy, rival in ranking[1:2]:
            note += f"Next, higher by {energy - ranking[0][0]:.2g}, was {Symmetry.of(rival)}. "
        note += "Name sectors under [symmetry] to compare them."
    return _entered(job, index, sector, (note,), before)


def _entered(
    job: Job, index: int, sector: Sector, notes: tuple[str, ...], before: Progress | None
) -> Progress:
    activity.doing("drawing the first configurations")
    leg = job.leg(index, sector).tabulating(sector)
    if before is None:
        product = starting_amplitudes(leg.hamiltonian) if job.starts_from_product else None  # type: ignore[arg-type]
        state = leg.first_state(job.seed, job.params, product=product)
    else:
        chains = None if before.leg.plan.source.is_exact else before.state.walkers.configs
        state = leg.first_state(job.seed, jax.device_get(before.state.psi.variables), chains)
    if state.psi.projection and _vanishes(state.psi, np.asarray(state.walkers.configs)):
        raise InputError(
            f"Nothing is left of the model when it is projected on {Symmetry.of(sector)}: it has "
            "a symmetry of its own, or starts as a constant. Use another sector, a model without "
            "that symmetry, or random initial parameters."
        )
    history, rollbacks = (before.history, before.rollbacks) if before else ([], ())
    return Progress(index, sector, notes, leg, state, history, (state, state), rollbacks)


def _ranking(sectors: list[Sector], progress: Progress) -> list[tuple[float, Sector]]:
    leg, state, batches = progress.leg, progress.state, []
    for index in range(math.ceil(RANKING_SAMPLES / leg.sampling.samples)):
        discard = 0 if index else leg.sampling.thermalization
        batch, _, state = measure(leg.plan, state, RANKING, index, discard)
        batches.append(jax.device_get(batch))

    def at(configs: np.ndarray) -> Any:
        parts = np.split(configs, len(batches))
        return np.concatenate([evaluate(leg.plan, state, part) for part in parts], axis=1)

    configs = np.concatenate([batch.configs for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches])
    return rank_sectors(sectors, progress.sector, configs, weights, at)


def _ranking_by_trials(
    job: Job, index: int, sectors: list[Sector], before: Progress
) -> list[tuple[float, Sector]]:
    """An excited state that was trained in one sector has no weight in the others to rank them."""
    assert job.lower
    ranking, steps = [], max(min(job.stages[index].steps, TRIAL_STEPS), 1)
    for sector in sectors:
        activity.doing(f"trying the sector {Symmetry.of(sector)}")
        with contextlib.suppress(InputError):  # Nothing is left of the model there.
            start = _entered(job, index, sector, (), before)
            _, energy = trial(start.leg.penalised(job.lower.penalties), start.state, steps)
            ranking.append((energy, sector))
    return sorted(ranking, key=lambda pair: pair[0])


def _vanishes(psi: Wavefunction, configs: np.ndarray) -> bool:
    """Whether the images cancel to rounding at each of a few configurations."""
    terms = np.asarray(_log_terms(psi, configs[:: math.ceil(len(configs) / PROBED_CONFIGS)]))
    amplitudes = np.exp(terms.astype(complex) - terms.real.max(axis=1, keepdims=True))
    rounding = 4 * np.finfo(terms.dtype).eps * (1 + abs(terms).max())
    return bool((abs(amplitudes.mean(axis=1)) < rounding).all())


@jax.jit
def _log_terms(psi: Wavefunction, configs: np.ndarray) -> jax.Array:
    assert psi.projection
    return psi.projection.log_terms(functools.partial(psi.unprojected, psi.params), configs)  # type: ignore[arg-type]
