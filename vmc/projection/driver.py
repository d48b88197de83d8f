"""A projection as a driver: segments of hops, and now and then a review of what they need."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from vmc.engine.blocks import LogRow
from vmc.engine.driver import Driver, Pause
from vmc.engine.step import Stream
from vmc.engine.trained import Trained
from vmc.exact.product_states import product_bound
from vmc.observables.estimates import Estimate, Observables
from vmc.projection import control
from vmc.projection.by_kernel import for_kernel
from vmc.projection.case import Case, case_of
from vmc.projection.control import FEWEST_LAGS, FIRST_LAGS, Findings, Goal, Review, Size
from vmc.projection.diagonal import DiagonalObservables
from vmc.projection.forward import Forward, Past, SlowModes
from vmc.projection.guides import Guide, GuideChoice, amplitudes_of, candidates
from vmc.projection.jastrow import JastrowGuide
from vmc.projection.result import GUIDES, GFMCResult
from vmc.projection.series import LAG, Series
from vmc.projection.step import Block, WalkPlan, block_of_hops
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.storage.folder import RunFolder
from vmc.support import activity
from vmc.support.checks import pick
from vmc.support.devices import replicated, sample_mesh
from vmc.support.errors import RunError

# Of one core, between two chances to save and to stop.
SECONDS_PER_STEP = 1.0
# In errors: how far noise can take the energy above a variational one.
SLACK = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What makes one projection another, as `vmc.gfmc` describes it. own: observables, by name."""

    guide: GuideChoice = "auto"
    walkers: int | None = None
    seed: int = 0
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Tally(NamedTuple):
    """reference: the E of the step. blocks, hops, seconds, lost: totals, with the cost as modelled.

    due: the segments until the next review, or 0 at the end. expected: the seconds at that end.
    energy, error: at the last review. mendings: how often the guide's tilt was evened out.
    """

    reference: float
    due: int
    expected: float
    energy: float | None = None
    error: float | None = None
    mendings: int = 0
    blocks: int = 0
    hops: int = 0
    seconds: float = 0.0
    lost: int = 0


class Projecting(NamedTuple):
    """All that changes during a projection, and its guide. So it is all that a checkpoint holds."""

    guide: Guide
    jastrow: JastrowGuide | None
    modes: SlowModes
    configs: np.ndarray
    size: Size
    series: Series
    forward: Forward
    tally: Tally
    history: list[LogRow]


class ProjectionDriver(Driver[Projecting]):
    """Call it inside `full_precision`. A stored state may go on towards another goal."""

    name, progress_key, end = "projection", "percent", 100

    def __init__(
        self, trained: Trained, options: Options, goal: Goal, case: Case | None = None
    ) -> None:
        self.trained, self.options = trained, options
        self.hamiltonian, self.case = trained.spin_hamiltonian, case or case_of(trained)
        self.observables = DiagonalObservables(
            self.hamiltonian, self.case.symmetries, options.own, self.case.is_singlet
        )
        known = ["energy", *self.observables.names]
        named = {pick("precision: the name", k, known): x for k, x in goal.precision.items()}
        self.goal = dataclasses.replace(goal, precision=named)
        self._key = jax.random.fold_in(jax.random.key(options.seed), Stream.PROJECTING)
        self._plan: tuple[JastrowGuide | None, WalkPlan] | None = None

    def _wanted_error(self, energy_less_constant: float) -> float:
        """Relative to |E|, unless a constant in H has made that huge or has cancelled it."""
        hamiltonian = self.hamiltonian
        size = min(abs(energy_less_constant + hamiltonian.constant), abs(energy_less_constant))
        return self.goal.of_energy * max(size, hamiltonian.energy_scale / 10)

    def init(self) -> Projecting:
        options, goal = self.options, self.goal
        starts = candidates(
            self.trained, self.case.symmetries, self.case.is_exact, options.guide, options.seed
        )
        error = self._wanted_error(starts[0].guide.energy)
        guide, jastrow, configs = min(
            starts, key=lambda x: control.expected_seconds(x.guide, error)
        )
        size = Size(options.walkers) if options.walkers else control.first_size(guide, error, goal)
        is_hopeless = goal.is_optional and FEWEST_LAGS * size.seconds_per_lag(guide) > goal.seconds
        expected = control.expected_seconds(guide, error)
        expected = expected if goal.precision else min(expected, goal.seconds)
        return Projecting(
            guide=guide,
            jastrow=None if guide.name == "state" else jastrow,
            modes=SlowModes.of(configs, self.observables),
            configs=np.resize(configs, (size.walkers, configs.shape[1])),
            size=size,
            series=Series.empty(),
            forward=Forward.empty(),
            tally=Tally(guide.energy, 0 if is_hopeless else FIRST_LAGS * LAG, expected),
            history=[],
        )

    def walk_plan(self, run: Projecting) -> WalkPlan:
        if self._plan is None or self._plan[0] is not run.jastrow:
            guide, elements, mesh = run.guide, self.hamiltonian.traceless_elements, sample_mesh()
            amplitudes = amplitudes_of(guide.name, guide.log_floor, self.trained, run.jastrow)
            if guide.name == "jastrow":
                amplitudes = for_kernel(amplitudes, elements, self.hamiltonian.space) or amplitudes
            plan = WalkPlan(
                elements, amplitudes, guide.least_rate, self.case.is_exact, guide.hops, mesh
            )
            self._plan = run.jastrow, replicated(plan, mesh)
        return self._plan[1]

    def is_finished(self, run: Projecting) -> bool:
        return not run.tally.due

    def step(self, run: Projecting) -> Projecting:
        activity.doing("projecting")
        seconds = run.size.seconds_per_lag(run.guide) / LAG
        # E must follow the energy closely at first.
        count = min(run.tally.due, len(run.series.time) // LAG, int(SECONDS_PER_STEP / seconds))
        for _ in range(max(count, 1)):
            run = self._after_segment(run)
        tally = run.tally._replace(reference=run.series.recent_energy(run.forward.slope))
        run = run._replace(tally=tally)
        run = run if tally.due else self._after_review(run)
        tally = run.tally
        row = {
            "step": len(run.history) + 1,
            "percent": min(int(100 * tally.seconds / max(tally.expected, 1e-9)), 99)
            if tally.due
            else 100,
            "energy": (tally.energy or tally.reference) + self.hamiltonian.constant,
            "error": tally.error,
            "walkers": run.size.walkers,
        }
        return run._replace(history=[*run.history, row])

    def _after_segment(self, run: Projecting) -> Projecting:
        plan, tally, (walkers, count) = self.walk_plan(run), run.tally, run.size
        configs, queued = replicated(run.configs, plan.mesh), []
        for number in range(tally.blocks, tally.blocks + count):  # The host runs ahead.
            configs, block = block_of_hops(plan, configs, self._key, number, tally.reference)
            queued.append(block)
        configs, queued = jax.device_get((configs, queued))
        blocks = Block(*map(np.array, zip(*queued, strict=True)))
        if not (blocks.growth > 0).all():
            raise RunError(
                "The guide's ratios are not finite at any walker. Check that the model's log ψ is "
                "finite, or train it again."
            )
        own = np.log(blocks.growth), blocks.time, blocks.time * tally.reference
        series = run.series.then(Series(*own, np.full(count, walkers)).joined(count))

        watch = functools.partial(run.modes.at, observables=self.observables)
        ancestors = functools.reduce(lambda older, newer: older[newer], blocks.parents)
        newest = run.configs.astype(np.int8), blocks.stays[0], watch(run.configs), ancestors
        rng = np.random.default_rng([self.options.seed, 1, tally.blocks])
        forward = run.forward.after(
            Past(*(x[None] for x in newest)),
            watch(configs),
            series.log_growth,
            self.observables,
            rng,
        )
        tally = tally._replace(
            due=tally.due - 1,
            blocks=tally.blocks + count,
            hops=tally.hops + count * walkers * plan.hops,
            seconds=tally.seconds + run.size.seconds_per_lag(run.guide) / LAG,
            lost=tally.lost + int(blocks.lost.sum()),
        )
        return run._replace(configs=configs, series=series, forward=forward, tally=tally)

    def _findings(self, run: Projecting) -> Findings:
        return control.findings(
            run.series, run.forward, self.observables, self.case.is_exact, run.tally.mendings
        )

    def _after_review(self, run: Projecting) -> Projecting:
        found, rival = self._findings(run), self.goal.rival
        tally = run.tally._replace(energy=found.energy.value, error=found.error)
        review = Review(
            found=found,
            goal=self.goal,
            guide=run.guide,
            size=run.size,
            wanted_error=self._wanted_error(found.energy.value),
            spent=tally.seconds,
            is_exact=self.case.is_exact,
            may_add_walkers=not self.options.walkers,
            mendings=tally.mendings,
            n_sites=self.hamiltonian.n_sites,
        )
        lowest = found.energy.value + self.hamiltonian.constant - control.CLEAR * found.error
        if rival is not None and not found.doubt and lowest > rival:
            return run
        if review.mends_tilt and run.jastrow:
            form = run.modes.form(found.tilt.mode, self.observables)
            return run._replace(
                jastrow=run.jastrow.times(*(found.tilt.slope * x for x in form)),
                series=Series.empty(),
                forward=Forward.empty(),
                tally=tally._replace(due=(FIRST_LAGS + 2) * LAG, mendings=tally.mendings + 1),
            )
        if size := review.larger_size():
            return _enlarged(run, size)._replace(tally=tally._replace(due=FIRST_LAGS * LAG))
        lags = review.lags_left()
        due = LAG * math.ceil(min(lags, 2 * found.pure_lags + 1))
        expected = tally.seconds + lags * run.size.seconds_per_lag(run.guide)
        return run._replace(tally=tally._replace(due=due, expected=expected))

    def result(self, run: Projecting, pause: Pause, resumed_from: list[int]) -> GFMCResult | None:
        """None if the budget was too small to begin."""
        if not run.forward.segments:
            return None
        found, hamiltonian = self._findings(run), self.hamiltonian
        energy = found.energy.value + hamiltonian.constant
        doubt = found.doubt or self._misfit(energy, found.error)
        warnings = [*self.trained.notes, *self._warnings(run, found, doubt)]
        pure = {k: Estimate(x.value[()], x.error[()]) for k, x in found.observables.items()}
        about, said = self.observables.about, self.case.statements()
        return GFMCResult(
            energy=energy,
            error=found.error,
            kind="exact" if self.case.is_exact else "fixed_node",
            observables=Observables({} if doubt else pure, about, 0, [], {}, frozenset(pure), said),
            warnings=warnings,
            is_controlled=not doubt,
            guide=run.guide.name,
            walkers=run.size.walkers,
            hops=run.tally.hops,
            time=found.energy.time,
            lag=run.series.lag,
            ancestors=found.ancestors,
            population_bias=-found.energy.correction,
            n_sites=hamiltonian.n_sites,
            step=int(self.trained.state.step),
        )

    def _misfit(self, energy: float, error: float) -> str | None:
        """A projection can only lower the energy, and an exact one lies below every state."""
        bound = product_bound(self.hamiltonian) if self.case.is_exact else None
        if bound is not None and energy > bound + SLACK * error:
            return "a product state lies lower, so the walkers have stayed in another phase"
        result = self.trained.result
        if result and energy > result.energy + SLACK * math.hypot(error, result.error or 0):
            return "the energy lies above that of the trained state"
        return None

    def _warnings(self, run: Projecting, found: Findings, doubt: str | None) -> Iterator[str]:
        cure = "Ask for a precision, which lifts the limit on the time"
        cure = "Leave walkers out" if self.options.walkers else cure
        if doubt:
            yield (
                f"The bias of the projection is not under control, as {doubt}. Do not quote its "
                f"energy. {cure}, or train a better state."
            )
            return
        if run.tally.lost:
            yield (
                f"The guide's ratios were not finite {run.tally.lost:,} times, and those walkers "
                "were dropped. Check the model's log ψ."
            )
        if not found.observables:
            yield (
                "There are no pure observables, as the walk was too short for its slowest mode. "
                "Ask for a precision in one of them by name, which lengthens it."
            )
        ratios = control.shortfalls(found, self.goal, self._wanted_error(found.energy.value))
        for name, ratio in ratios.items():
            if math.isnan(ratio):
                yield f"{name} is zero within its error, or not finite, so no precision fits it."
            elif 1 < ratio < math.inf:
                yield f"The error of {name} is {ratio:.2g} times its goal. {cure}."

    def save(self, folder: RunFolder, run: Projecting) -> None:
        forward = run.forward
        arrays = {name: getattr(run, name) for name in ("jastrow", "modes", "configs", "series")}
        arrays |= {"past": forward.past, "sums": forward.sums}
        arrays |= {"moments": forward.moments, "lineage": forward.lineage}
        record = {name: getattr(run, name) for name in ("guide", "size", "tally", "history")}
        record |= {"segments": forward.segments, "goal": dataclasses.asdict(self.goal)}
        folder.save_checkpoint(len(run.history), encode({"": arrays}, record))

    def restored(self, checkpoint: Checkpoint) -> Projecting:
        arrays, record = checkpoint.arrays, checkpoint.record

        def under(prefix: str) -> dict[str, np.ndarray]:
            return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

        jastrow, past, levels = under("jastrow/"), under("past/"), self.hamiltonian.space.levels
        sums = under("sums/"), record["segments"], arrays["moments"], arrays["lineage"]
        run = Projecting(
            guide=Guide(*record["guide"]),
            jastrow=JastrowGuide(**jastrow, levels=levels) if jastrow else None,
            modes=SlowModes(**under("modes/")),
            configs=arrays["configs"],
            size=Size(*record["size"]),
            series=Series(**under("series/")),
            forward=Forward(Past(**past) if past else None, *sums),
            tally=Tally(*record["tally"]),
            history=record["history"],
        )
        if record["goal"] == dataclasses.asdict(self.goal):
            return run
        if run.forward.segments >= LAG:
            return self._after_review(run._replace(tally=run.tally._replace(due=0)))
        return run._replace(tally=run.tally._replace(due=FIRST_LAGS * LAG))

    def introduction(self, run: Projecting) -> list[str]:
        if self.is_finished(run):
            return []
        guide = f"{run.size.walkers:,} walkers, guided by {GUIDES[run.guide.name]}"
        return [f"projecting: {self.case.reason}", guide]

    def news(self, before: Projecting, after: Projecting) -> str | None:
        walkers = after.size.walkers
        return f"going on with {walkers:,} walkers" if walkers != before.size.walkers else None


def _enlarged(run: Projecting, size: Size) -> Projecting:
    """What was gathered stays, unless its lag was shorter or its ancestors were too few."""
    series, forward, more = run.series, run.forward, size.walkers // run.size.walkers
    forward = forward.with_more_walkers(more)
    if size.blocks > run.size.blocks:
        series, forward = series.joined(size.blocks // run.size.blocks), Forward.empty()
    if run.forward.ancestors < control.FEW_ANCESTORS:
        series, forward = Series.empty(), Forward.empty()
    configs = np.repeat(run.configs, more, axis=0)
    return run._replace(configs=configs, size=size, series=series, forward=forward)
