"""The spectrum of a trained state in a basis of local operators, from its samples."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vmc.engine.trained import Trained
from vmc.observables.drawing import Draws
from vmc.observables.jackknife import BLOCKS as CHAIN_BLOCKS
from vmc.operators.matrix_elements import rows_by_move
from vmc.spectra.amplitudes import Crossings, amplitudes
from vmc.spectra.basis import Basis, Excitation, up_to
from vmc.spectra.contraction import combinations, lines_of, solved
from vmc.spectra.matrices import GROUP, RUN, Estimator, Samples, Sums
from vmc.spectra.poles import Found
from vmc.spectra.tables import excitation_table
from vmc.support import activity

# For the jackknife. Each replica takes an eigenvalue problem at each momentum.
BLOCKS = 16
# The basis is compared with the first part of it that is so many times smaller.
GROWTH = 4
# Of the width of the band, the part that the combinations resolve best.
LOW_SHARE = 0.2


class SampleStore:
    """Two sets of samples of a state, which grow on demand: to choose states and to measure."""

    def __init__(self, trained: Trained, seed: int) -> None:
        self.draws, self._rng = Draws(trained, seed, role=3), np.random.default_rng(seed)
        self._sets: tuple[list[Samples], list[Samples]] = [], []

    @property
    def count(self) -> int:
        return sum(each.weights.size for kept in self._sets for each in kept)

    def blocks(self, purpose: int, count: int) -> list[Samples]:
        """At least so many samples in all, by blocks of whole chains."""
        kept, per_block = self._sets[purpose], RUN * -(-count // (RUN * BLOCKS))
        while (held := sum(each.weights.shape[1] for each in kept)) < per_block:
            activity.doing(f"drawing samples, at {BLOCKS * held:,} of {BLOCKS * per_block:,}")
            kept.append(self._next())
        configs, weights = (np.hstack(x)[:, :per_block] for x in zip(*kept, strict=True))
        return list(map(Samples, configs, weights / weights.mean()))

    def _next(self) -> Samples:
        draw = next(self.draws)
        configs, weights = draw.configs, draw.weights
        if draw.is_sum:
            rows = self._rng.choice(len(weights), RUN * CHAIN_BLOCKS, p=weights / weights.sum())
            configs, weights = configs[rows], np.ones(len(rows))
        return Samples(configs.reshape(BLOCKS, -1, configs.shape[1]), weights.reshape(BLOCKS, -1))


class Counts(NamedTuple):
    """The samples that choose the combinations, and those that measure them."""

    choosing: int
    measuring: int


@dataclasses.dataclass(frozen=True)
class Trial:
    """One size of the basis of a channel."""

    basis: Basis
    excitations: list[Excitation]
    estimator: Estimator
    # For each source: its row among the momenta that are measured, and its vector there.
    sources: list[tuple[int, np.ndarray]]

    @classmethod
    def of(cls, basis: Basis, size: int, store: SampleStore) -> "Trial":
        activity.doing(f"tabulating {size:,} operators")
        channel, translations, psi = basis.channel, basis.translations, store.draws.psi
        example = store.blocks(1, 1)[0]
        centre = example.configs.mean() if basis.parity is None else 0.0
        spread = float(np.sqrt(((example.configs - centre) ** 2).mean())) or 1.0
        excitations = basis.first(size)
        table = excitation_table(basis, excitations, float(centre), spread)
        # Only a move of H is sure to lead where ψ is not zero.
        own_moves = {(), *rows_by_move(basis.hamiltonian.expansion)}
        seeds = basis.generators[: len(channel.seeds)]
        from_start = not channel.is_neutral or any(x.rows[0][0] not in own_moves for x in seeds)
        one = Crossings(example.configs[None, :GROUP], np.ones((1, GROUP)), np.zeros(1, np.int32))
        traced = amplitudes.eval_shape(table, psi, one, from_start)
        sources = [(momentum, vector) for _, momentum, vector in channel.sources]
        if not jnp.iscomplexobj(traced.commutator):  # Then −k has the conjugate matrices of k.
            opposite = translations.opposites
            sources = [(k, v) if k <= opposite[k] else (opposite[k], v.conj()) for k, v in sources]
        momenta = sorted({momentum for momentum, _ in sources})
        waves = np.real_if_close(translations.waves[momenta], 1000)
        sources = [(momenta.index(momentum), vector) for momentum, vector in sources]
        return cls(basis, excitations, Estimator(table, psi, waves, from_start), sources)

    def solve(self, store: SampleStore, counts: Counts, seed: int) -> list[Found]:
        """For each source."""
        seeds, size = len(self.basis.channel.seeds), len(self.excitations)
        rng = np.random.default_rng([seed, size])
        blocks = store.blocks(0, counts.choosing)
        activity.doing(f"choosing among {size:,} operators, on {counts.choosing:,} samples")
        rough = self.estimator.sums(Samples(*map(np.concatenate, zip(*blocks, strict=True))), rng)
        mixtures, scales = self._mixtures(rough)
        blocks, sums = store.blocks(1, counts.measuring), []
        for block, samples in enumerate(blocks):
            activity.doing(f"measuring the poles, at {block} of {BLOCKS} blocks of samples")
            sums.append(self.estimator.sums(samples, rng, mixtures))
        replicas = jax.tree.map(_replicas, *sums)

        larger, smaller = np.split(np.arange(seeds, mixtures.shape[1]), 2)
        found: dict[int, Found] = {}
        by_momentum = sorted(enumerate(self.sources), key=lambda pair: pair[1][0])
        for momentum, sources in itertools.groupby(by_momentum, lambda pair: pair[1][0]):
            overlaps, energies, means = replicas.at(momentum)
            whole, part = (solved(overlaps, energies, x, seeds) for x in (larger, smaller))
            for number, (_, vector) in sources:
                direct = _moments(rough.at(momentum)[:2], vector)
                vector = vector * scales
                moments = direct + _scatter(_moments((overlaps, energies), vector), counts)
                elastic = abs(means[:, :seeds] @ vector) ** 2
                found[number] = Found(
                    lines_of(whole, vector), lines_of(part, vector), elastic, moments
                )
        return [found[number] for number in range(len(found))]

    def _mixtures(self, rough: Sums) -> tuple[np.ndarray, np.ndarray]:
        """At each momentum the seeds, the combinations of the basis, and those of a part of it.

        The seeds are divided by their usual norms, which are returned too.
        """
        seeds, size = len(self.basis.channel.seeds), len(self.excitations)
        fewer = seeds + len(up_to(self.excitations[seeds:], size // GROWTH - seeds))
        squares = np.einsum("kaa->a", rough.overlaps).real / len(rough.overlaps) / rough.norm
        scales = np.sqrt(np.where(squares > 0, squares, 1)).astype(float)
        overlaps, energies = (np.einsum("kaa->k", x[:, :seeds, :seeds]).real for x in rough[:2])
        is_excited = overlaps > 1e-3 * overlaps.max()
        means = energies[is_excited] / overlaps[is_excited] if is_excited.any() else np.zeros(1)
        floor, frequency = self._floor_and_frequency(means)
        found = []
        for momentum in range(len(rough.overlaps)):
            overlap, energy = (x / np.outer(scales, scales) for x in rough.at(momentum)[:2])
            energy = energy - floor * overlap
            part = combinations(overlap[:fewer, :fewer], energy[:fewer, :fewer], seeds, frequency)
            whole = combinations(overlap, energy, seeds, frequency)
            part = np.pad(part, ((0, 0), (0, size - fewer)))
            found.append(np.vstack([np.eye(seeds, size), whole, part]) / scales)
        return np.array(found), scales[:seeds]

    def _floor_and_frequency(self, means: np.ndarray) -> tuple[float, float]:
        """An energy below all poles, and how far above it they are to be told apart best.

        means: the mean frequency at each momentum. In another sector they may have any offset.
        """
        scale = self.basis.hamiltonian.energy_scale
        if self.basis.channel.is_neutral:
            return 0.0, LOW_SHARE * max(means.max(), 1e-3 * scale)
        width = max(np.ptp(means), 0.1 * scale)
        return means.min() - width / 2, LOW_SHARE * width


def _moments(matrices: tuple[np.ndarray, ...], vector: np.ndarray) -> np.ndarray:
    """⟨A†A⟩ and ⟨A†[H, A]⟩ from S and K, where A is this combination of the seeds."""
    of_seeds = (x[..., : len(vector), : len(vector)] for x in matrices)
    return np.stack([(x @ vector @ vector.conj()).real for x in of_seeds], axis=-1)


def _scatter(measured: np.ndarray, counts: Counts) -> np.ndarray:
    """Replicas for the noise of the choosing samples, which are summed in one piece.

    It is that of the measuring samples, scaled to their number. Each replica takes the noise of
    another block, as the two sets are independent.
    """
    noise = np.roll(measured[1:] - measured[0], 1, axis=0)
    return np.pad(noise, ((1, 0), (0, 0))) * (counts.measuring / counts.choosing) ** 0.5


def _replicas(*blocks: np.ndarray) -> np.ndarray:
    total = np.sum(blocks, axis=0)
    return np.array([total, *(total - block for block in blocks)])
