"""Amplitude ratios for local moves: the interface of a fast update, and its generic fallback."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact, Int

from ansatz.core.own_updates import OwnUpdates
from ansatz.core.particle_signs import ParticleImages, move_signs
from ansatz.core.protocols import FastUpdates, ProjectedUpdates
from ansatz.core.wavefunction import Wavefunction
from ansatz.core.wrappers import with_sign_rule
from ansatz.numerics.chunking import even_chunks
from ansatz.numerics.inspection import side_by_side
from samplers.mcmc.metropolis import WholeSweep, whole_sweep
from samplers.mcmc.moves import Change, Moves, level_index, level_values
from samplers.mcmc.targets import Evaluation, Proposal, Reevaluating, Target, made_for
from samplers.support.hardware import hardware

# Stands for the log of an amplitude of zero, and can be subtracted from itself.
LOWEST_LOG = -1e30
# The ratios of a batch are taken in this many groups, of which the empty ones are left out.
CPU_GROUPS, GPU_GROUPS = 16, 7


class LocalUpdates(Target, Protocol):
    """|ψ|² as a target to sample, and ψ(s′)/ψ(s) for a table of moves.

    A model offers it through a method `local_updates(variables)`, beside its `__call__`.
    """

    def ratios(
        self, configs: Int[Array, "batch sites"], moves: Moves, wanted: Bool[Array, "batch moves"]
    ) -> Inexact[Array, "batch moves"]:
        """ψ(s′)/ψ(s) where `wanted`, and anything elsewhere. Wanted moves are allowed ones."""


@runtime_checkable
class LowRankUpdates(LocalUpdates, Protocol):
    """Updates of an inverse matrix, for moves of up to so many sites. Ratios go further."""

    widest_move: float
    widest_ratio: float

    def logs_and_ratios(self, configs: Array, moves: Moves, wanted: Array) -> tuple[Array, Array]:
        """log ψ and the ratios, from one pass."""


class Carried(NamedTuple):
    """What a walk knows where it stands.

    log_psi: need only be kept for an image. table: whatever makes the next of these cheap.
    """

    log_psi: Inexact[Array, " rows"]
    ratios: Inexact[Array, "rows moves"]
    table: Any


@runtime_checkable
class Carrying(Protocol):
    """Updates that follow a walker from hop to hop in O(N²), where solving anew takes O(N³)."""

    def can_carry(self, moves: Moves, is_image: bool) -> bool:
        """Whether it serves these moves, and gains.

        A walker avoids the nodes of ψ, but not those of one image or term. To carry one of those,
        it must be able to solve anew for a single row, which takes a branch.
        """

    def carried(self, table: Any, configs: Array, change: Change, moves: Moves) -> Carried:
        """After this change to `configs`, from their `table`, or from scratch if that is None.

        The sites of `moves` have a first axis of images, each with an equal share of the rows.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class FullEvaluation(Reevaluating):
    """`LocalUpdates` for any model, by running the network on each new configuration."""

    psi: Wavefunction

    def evaluate(self, configs: Array) -> Evaluation:
        return Evaluation(2 * self.psi.log_network(configs).real)

    def ratios(
        self, configs: Array, moves: Moves, wanted: Array, chosen: Array | None = None
    ) -> Array:
        """Pack the wanted pairs into chunks, and loop over only as many as they fill."""
        log_psi = self.psi.log_network(configs)
        # A part-filled last chunk is wasted work, so keep chunks small beside the whole.
        groups = CPU_GROUPS
        if not hardware().is_cpu:  # It waits for each group, so none is less than a whole chunk.
            groups = min(GPU_GROUPS, even_chunks(max(wanted.size, 1), self.psi.chunk_size)[0])
        per_group, size = even_chunks(max(math.ceil(wanted.size / groups), 1), self.psi.chunk_size)
        capacity = groups * per_group * size
        (pairs,) = jnp.nonzero(wanted.ravel(), size=capacity, fill_value=wanted.size)

        def evaluate_chunk(index: Array, ratios: Array) -> Array:
            chunk = jax.lax.dynamic_slice_in_dim(pairs, index * size, size)
            row, column = jnp.divmod(
                jnp.where(chunk < wanted.size, chunk, chunk[0]), wanted.shape[1]
            )
            move = column if chosen is None else chosen[row, column]
            moved = moves.change(configs[row], move).apply(configs[row])
            ratio = jnp.exp(self.psi.log_network(moved) - log_psi[row])
            # Added to zeros, since a GPU sets complex128 entries one after another.
            return ratios.at[chunk].add(ratio, mode="drop")

        chunks, zeros = (wanted.sum() + size - 1) // size, jnp.zeros(wanted.size, log_psi.dtype)
        ratios = hardware().loop_up_to(chunks, (groups, per_group), evaluate_chunk, zeros)
        return ratios.reshape(wanted.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class ProductUpdates:
    """The `LocalUpdates` of a product, from those of each factor."""

    factors: list[Wavefunction]
    parts: list[LocalUpdates]

    def for_moves(self, moves: Moves) -> "ProductUpdates":
        return dataclasses.replace(self, parts=[made_for(part, moves) for part in self.parts])

    def evaluate(self, configs: Array) -> Evaluation:
        return _joined([part.evaluate(configs) for part in self.parts])

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        each = zip(self.parts, before.cache, strict=True)
        proposals = [part.ratio(own, change, moved) for part, own in each]
        return Proposal(sum(proposal.log_ratio for proposal in proposals), proposals)  # type: ignore[arg-type]

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        each = zip(self.parts, before.cache, proposal.pending, strict=True)
        return _joined([part.commit(own, pending, accepted) for part, own, pending in each])

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        """That of the first factor, if it can carry the only other one along."""
        is_pair = len(self.parts) == 2 and times is None
        return whole_sweep(self.parts[0], kind, self.parts[1]) if is_pair else None

    def ratios(self, configs: Array, moves: Moves, wanted: Array, cache: Any = None) -> Array:
        each = itertools.zip_longest(self.factors, cache or ())
        return math.prod(amplitude_ratios(f, configs, moves, wanted, cache=x) for f, x in each)  # type: ignore[return-value]


def _joined(evaluations: list[Evaluation]) -> Evaluation:
    return Evaluation(sum(each.log_density for each in evaluations), evaluations)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class ImageUpdates(FullEvaluation):
    """The `LocalUpdates` of a projection: the ratios of each image, weighted by its share of ψ.

    Its chain is the plain one. Training does without that, and samples a single image.
    """

    def ratios(
        self, configs: Array, moves: Moves, wanted: Array, chosen: Any = None, cache: Any = None
    ) -> Array:
        """cache: of a walk, with the rows of one image after those of another."""
        projection = self.psi.projection
        assert projection is not None and chosen is None
        alone = dataclasses.replace(self.psi, projection=None, angles=projection.angles)
        is_real = self.psi.has_real_amplitudes(configs)

        def term(
            sites: Array, sources: Array, sign: Array, coefficient: Array, cache: Any
        ) -> list[Array]:
            image = sign * configs[:, sites]
            moved = dataclasses.replace(
                moves, sites=sources[moves.sites], shifts=sign * moves.shifts
            )
            logs, ratios = _logs_and_ratios(alone, image, moved, wanted, cache)
            if particles := projection.particles:
                logs += 1j * particles.angle(sites, image).astype(logs.real.dtype)
                factors = _change_of_factor(particles, sites, configs, moves, image, moved)
                ratios *= factors.real if is_real else factors
            phase = coefficient * jnp.exp(1j * logs.imag)
            phase = phase.real if is_real else phase
            return [jnp.nan_to_num(logs.real, neginf=LOWEST_LOG), phase, phase[:, None] * ratios]

        def first_of(images: Any) -> Any:
            return jax.tree.map(lambda x: x[0], images)

        def add(totals: list[Array], group: Any) -> tuple[list[Array], None]:
            old_scale, old_sum, old_moved = totals
            if together == 1:
                scales, values, moved = (x[None] for x in term(*first_of(group)))
            else:
                scales, values, moved = jax.vmap(term)(*group)
            largest = jnp.maximum(old_scale, scales.max(axis=0))
            old, new = jnp.exp(old_scale - largest), jnp.exp(scales - largest)
            moved = old[:, None] * old_moved + (new[..., None] * moved).sum(axis=0)
            return [largest, old * old_sum + (new * values).sum(axis=0), moved], None

        sources = np.argsort(projection.sites, axis=1).astype(np.int32)
        caches = jax.tree.map(lambda x: x.reshape(len(projection), -1, *x.shape[1:]), cache)
        coefficients = jnp.asarray(projection.coefficients)
        images = projection.sites, sources, projection.signs, coefficients, caches
        term = jax.jit(term)  # Traced once, for the shapes and for the loop.
        first = first_of(images)
        together = side_by_side(len(projection), term, *first)
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, *first))
        start[0] += LOWEST_LOG
        groups = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), images)
        _, total, moved = jax.lax.scan(add, start, groups)[0]
        return moved / total[:, None]


def _change_of_factor(
    particles: ParticleImages,
    sites: Array,
    configs: Array,
    moves: Moves,
    image: Array,
    moved: Moves,
) -> Array:
    """By what each move multiplies the factor of one image, in which it is the move `moved`."""
    factors: Any = jnp.ones((), jnp.float32)
    if particles.are_fermions:
        for rows, own in ((configs, moves), (image, moved)):
            factors *= move_signs(rows, own, particles.boson_stride)
    if particles.gauge:
        change = moved.changes(image)
        turns = particles.turns(sites)[change.sites] * (change.new - change.old) / 2
        factors *= jnp.exp(1j * turns.sum(axis=-1))
        if particles.modulus:
            before = image.sum(axis=-1, keepdims=True)
            after = before + (change.new - change.old).sum(axis=-1)
            turn = particles.common_turn(sites, after) - particles.common_turn(sites, before)
            factors *= jnp.exp(-1j * turn)
    return factors


def _logs_and_ratios(
    psi: Wavefunction, configs: Array, moves: Moves, wanted: Array, cache: Any
) -> tuple[Array, Array]:
    """log ψ and `amplitude_ratios`, from one pass where the model finds both together."""
    updates = local_updates(psi, moves.sites.shape[1], for_chain=False)
    if isinstance(updates, ProductUpdates):
        each = itertools.zip_longest(psi.factors, cache or ())
        logs, ratios = zip(
            *(_logs_and_ratios(f, configs, moves, wanted, x) for f, x in each), strict=True
        )
        log_psi, found = sum(logs[1:], logs[0]), math.prod(ratios)
    elif cache:
        log_psi, found = cache.log_psi, cache.ratios
    elif isinstance(updates, LowRankUpdates):
        log_psi, found = updates.logs_and_ratios(configs, moves, wanted)
    else:
        log_psi, found = psi.log_network(configs), updates.ratios(configs, moves, wanted)
    found = _with_turns(jnp.where(wanted, found, 0), psi.angles, configs, moves)
    return with_sign_rule(log_psi, psi.angles, configs), found


def local_updates(psi: Wavefunction, width: int = 0, for_chain: bool = True) -> LocalUpdates:
    """The model's own fast updates if it has them. Either way the sign rule is left out.

    width: of the moves that will be made, as some updates serve only up to their `widest_move`.
    for_chain: whether moves are to be accepted. Ratios alone may reach further, to `widest_ratio`.
    """
    if is_summed_by_image(psi):
        return ImageUpdates(psi)
    if psi.factors and not psi.projection and psi.model.uses_fast_paths:
        parts = [local_updates(factor, width, for_chain) for factor in psi.factors]
        return ProductUpdates(psi.factors, parts)
    if psi.projection and (projected := _projected_updates(psi)):
        updates = projected.projected_updates(psi.variables, psi.projection)
    elif fast := psi.model.offering(FastUpdates):
        updates = fast.local_updates(psi.variables)
    else:
        return FullEvaluation(psi)
    if has_own_updates(psi):
        return OwnUpdates(updates, f"{psi.model.name}.{updates_name(psi)}(...)")
    if isinstance(updates, LowRankUpdates):
        widest = updates.widest_move if for_chain else updates.widest_ratio
        return updates if width <= widest else FullEvaluation(psi)
    return updates


def has_fast_updates(psi: Wavefunction) -> bool:
    """Whether a ratio costs less than a pass through the whole model."""
    if psi.factors:
        return any(map(has_fast_updates, psi.factors))
    return bool(_projected_updates(psi) or psi.model.offering(FastUpdates))


def is_summed_by_image(psi: Wavefunction) -> bool:
    """Whether it is projected, and has fast updates only for one image at a time."""
    is_unserved = psi.projection is not None and not _projected_updates(psi)
    return is_unserved and has_fast_updates(psi.without_projection())


def has_own_updates(psi: Wavefunction) -> bool:
    """Whether its ratios come from fast updates that the user has written."""
    if psi.factors:
        return any(map(has_own_updates, psi.factors))
    return updates_name(psi) in psi.model.own_fast_paths


def updates_name(psi: Wavefunction) -> str:
    """The method through which its model would offer fast updates."""
    return "projected_updates" if _projected_updates(psi) else "local_updates"


def _projected_updates(psi: Wavefunction) -> ProjectedUpdates | None:
    # A model's own sum over images lacks the signs and phases that particles give each.
    is_plain = psi.projection and not psi.projection.particles
    return psi.model.offering(ProjectedUpdates) if is_plain else None


def amplitude_ratios(
    psi: Wavefunction,
    configs: Array,
    moves: Moves,
    wanted: Array,
    chosen: Array | None = None,
    cache: Any = None,
) -> Array:
    """ψ(s′)/ψ(s), sign rule included, where `wanted`, and exactly zero elsewhere.

    chosen: each configuration's own moves, in place of the whole table, which fast updates need.
    cache: that of a walk of this ψ (`walks.py`), which stands at `configs`.
    """
    if chosen is not None:
        ratios = FullEvaluation(psi).ratios(configs, moves, wanted, chosen)
    else:
        updates = local_updates(psi, moves.sites.shape[1], for_chain=False)
        if isinstance(updates, ProductUpdates | ImageUpdates):
            ratios = updates.ratios(configs, moves, wanted, cache=cache)
        else:
            ratios = cache.ratios if cache else updates.ratios(configs, moves, wanted)
    return _with_turns(jnp.where(wanted, ratios, 0), psi.angles, configs, moves, chosen)


def _with_turns(
    ratios: Array,
    angles: tuple[float, ...] | None,
    configs: Array,
    moves: Moves,
    chosen: Array | None = None,
) -> Array:
    """The ratios times those of a sign rule."""
    if angles is None:
        return ratios
    values = level_values(moves.levels)
    steps = moves.shifted(jnp.asarray(values), moves.shifts[..., None]) - values
    # A table by site and shift, or XLA takes the exponentials anew for each sample.
    table = np.exp(1j * np.outer(angles, np.arange(1 - moves.levels, moves.levels)))
    table = table.real if all(angle % math.pi == 0 for angle in angles) else table
    turns = jnp.asarray(table)[moves.sites[..., None], steps // 2 + moves.levels - 1]
    levels = level_index(configs, moves.levels)
    if chosen is None:
        levels = levels[:, moves.sites]
    else:
        levels, turns = jax.vmap(jnp.take)(levels, moves.sites[chosen]), turns[chosen]
    for k in range(moves.sites.shape[1]):
        ratios = ratios * choose_by_level(levels[..., k], jnp.moveaxis(turns[..., k, :], -1, 0))
    return ratios


def choose_by_level(level: Int[Array, "batch moves"], options: Array) -> Array:
    """`options[level[b, m], m]`, by selects, which vectorise where a gather does not."""
    chosen = options[0]
    for index in range(1, len(options)):
        chosen = jnp.where(level == index, options[index], chosen)
    return chosen
