"""The states A|ψ⟩ whose spectra add up to the mean over the symmetries of H.

The spectrum of A in the image of ψ under a symmetry is that of an image of A in ψ itself. Each
image is split into parts with one momentum and one change of the conserved numbers, since H joins
no two of those.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex
from scipy import sparse

from vmc.operators.algebra import Operator, Term, gain_of
from vmc.operators.expansion import on_modes
from vmc.spaces.spins import SpinSpace
from vmc.spectra.probed import Part, Probed
from vmc.spectra.translations import Translations
from vmc.spectra.words import Word, as_words, charge_of, ordered, particles_added
from vmc.symmetry.full_group import FullGroup
from vmc.symmetry.transformations import Transformation, rotations_about, turned

# Of the squared size of an operator.
NEGLIGIBLE = 1e-14
POINTS_AT_ONCE = 32


class Source(NamedTuple):
    """The operator Σ vector[a] seeds[a](k), at the momentum k, which adds to a point's spectrum."""

    point: int
    momentum: int
    vector: Complex[np.ndarray, " seeds"]


@dataclasses.dataclass
class Channel:
    """The sources that lead into one sector.

    charge: the change of each number that the space fixes. sign: that of the frequencies.
    seeds: words on modes, of which no two are translations of each other.
    """

    charge: tuple[int, ...]
    sign: int
    seeds: list[Word] = dataclasses.field(default_factory=list)
    sources: list[Source] = dataclasses.field(default_factory=list)

    @property
    def particles_added(self) -> int:
        return particles_added(self.seeds[0])

    @property
    def is_neutral(self) -> bool:
        """Whether ψ itself lies in the sector."""
        return not any(self.charge)


class _Map(NamedTuple):
    """What a symmetry does to the coefficients of words."""

    matrix: sparse.csr_array
    conjugates: bool = False

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        flat = (vectors.conj() if self.conjugates else vectors).reshape(-1, vectors.shape[-1])
        return (flat @ self.matrix).reshape(*vectors.shape[:-1], -1)


def channels_of(
    probed: Probed, space: SpinSpace, group: FullGroup, translations: Translations
) -> list[Channel]:
    """Those that keep the conserved numbers come first."""
    channels: dict[tuple, Channel] = {}
    # For each word on modes: its channel, its seed, and the seed's translation that it equals.
    places: dict[tuple[Word, int], tuple[tuple, int, int, complex]] = {}

    def place_of(word: Word, sign: int) -> tuple[tuple, int, int, complex]:
        if (word, sign) not in places:
            key = charge_of(word, space), sign
            seeds = channels.setdefault(key, Channel(*key)).seeds
            for number, (image, factor) in enumerate(translations.images(word)):
                places.setdefault((image, sign), (key, len(seeds), number, 1 / factor))
            seeds.append(word)
        return places[word, sign]

    for part in probed.parts:
        words, stages = _stages(part, space, group, translations)
        for first in range(0, probed.points, POINTS_AT_ONCE):
            images = part.coefficients[first : first + POINTS_AT_ONCE, None]
            for stage in stages:
                images = _compressed(np.hstack([share * each(images) for share, each in stage]))
            sizes = (abs(images) ** 2).sum(axis=(0, 1))
            columns = defaultdict(list)
            for column in np.flatnonzero(sizes > NEGLIGIBLE * sizes.sum()):
                key, seed, number, factor = place_of(words[column], part.sign)
                columns[key].append((seed, number, factor * images[..., column]))
            for key, entries in columns.items():
                found = _by_momentum(entries, len(channels[key].seeds), translations, first)
                channels[key].sources += found
    for channel in channels.values():
        size = len(channel.seeds)
        channel.sources = [
            x._replace(vector=np.pad(x.vector, (0, size - len(x.vector)))) for x in channel.sources
        ]
    return sorted(channels.values(), key=lambda channel: sum(map(abs, channel.charge)))


def _by_momentum(
    entries: list[tuple[int, int, np.ndarray]], seeds: int, translations: Translations, first: int
) -> Iterator[Source]:
    """entries: a seed, a translation, and its coefficient with axes (point, image)."""
    coefficients = np.zeros((*entries[0][2].shape, seeds, translations.count), complex)
    for seed, number, values in entries:
        coefficients[..., seed, number] += values
    at_momenta = np.moveaxis(coefficients @ translations.waves.conj().T, -1, 1)
    sizes = (abs(at_momenta) ** 2).sum(axis=(2, 3))
    for point, momentum in np.argwhere(sizes > NEGLIGIBLE * sizes.max()).tolist():
        for vector in _compressed(at_momenta[point, momentum][None])[0]:
            yield Source(first + point, momentum, vector)


def _compressed(vectors: np.ndarray) -> np.ndarray:
    """The fewest vectors with the same Σ |v⟩⟨v| at each point. Axes: (point, vector, entry)."""
    sizes, mixtures = np.linalg.eigh(vectors @ vectors.conj().swapaxes(1, 2))
    kept = sizes.max(axis=0) >= 100 * NEGLIGIBLE * sizes.max()
    return mixtures[..., kept].conj().swapaxes(1, 2) @ vectors


def _stages(
    part: Part, space: SpinSpace, group: FullGroup, translations: Translations
) -> tuple[list[Word], list[list[tuple[float, _Map]]]]:
    """The maps that take the mean one layer of the group at a time, each with √(its weight).

    The last one leads to words on modes, which are returned too.
    """
    plain = {modes.tobytes() for modes in translations.modes}

    def is_plain(g: Transformation) -> bool:
        return np.array_equal(g.spin, np.eye(3)) and space.on_modes(g.sites).tobytes() in plain

    layers = [
        [(1 / len(elements), g) for g in elements]
        for _, elements in group.layers
        if not all(map(is_plain, elements))
    ]
    words, stages = part.words, []
    for layer in [*_rotations(part, group), *layers]:
        words, maps = _maps(words, [_action(g, group.of_spins) for _, g in layer])
        each = zip(layer, maps, strict=True)
        stages.append([(weight**0.5, _Map(x, g.conjugates)) for (weight, g), x in each])

    def onto_modes(word: Word) -> dict[Word, complex]:
        return as_words(Operator(on_modes(Term(1 + 0j, word), space, may_be_odd=True)))

    words, (matrix,) = _maps(words, [onto_modes])
    return words, [*stages, [(1.0, _Map(matrix))]]


def _rotations(part: Part, group: FullGroup) -> list[list[tuple[float, Transformation]]]:
    """The continuous rotations as one layer, or none if they leave the operator as it is."""
    degree = max(map(len, part.words))
    mixed = np.random.default_rng(0).normal(size=len(part.coefficients)) @ part.coefficients
    example = Operator(map(Term, mixed.tolist(), part.words))
    mean = turned(example, *rotations_about(group.axes, degree), group.of_spins)
    if all(abs(share) < 1e-9 for share in as_words(mean - example).values()):
        return []
    identity = Transformation.identity(group.n_sites)
    turns, weights = rotations_about(group.axes, 2 * degree)
    return [[(w, identity._replace(spin=turn)) for turn, w in zip(turns, weights, strict=True)]]


def _action(g: Transformation, of_spins: bool) -> Callable[[Word], dict[Word, complex]]:
    sites, angles = g.sites.tolist(), g.angles.tolist()

    @functools.cache
    def of_symbols(symbols: tuple[str, ...]) -> dict[Word, complex]:
        """With each factor on a site of its own, which keeps their order."""
        pattern = Operator([Term(1 + 0j, tuple((s, k) for k, s in enumerate(symbols)))])
        return as_words(turned(pattern, g.spin[None], np.ones(1), of_spins))

    def image(word: Word) -> dict[Word, complex]:
        phase = np.exp(1j * sum(gain_of(symbol) * angles[site] for symbol, site in word))
        found: dict[Word, complex] = defaultdict(complex)
        for pattern, share in of_symbols(tuple(symbol for symbol, _ in word)).items():
            moved, sign = ordered(tuple((symbol, sites[word[k][1]]) for symbol, k in pattern))
            found[moved] += sign * share * phase
        return found

    return image


def _maps(
    words: list[Word], actions: list[Callable[[Word], dict[Word, complex]]]
) -> tuple[list[Word], list[sparse.csr_array]]:
    """All the words that the actions lead to, and for each action its matrix to those."""
    numbers: dict[Word, int] = {}
    entries = [
        [
            (share, row, numbers.setdefault(image, len(numbers)))
            for row, word in enumerate(words)
            for image, share in action(word).items()
        ]
        for action in actions
    ]
    shape, parts = (len(words), len(numbers)), (zip(*own, strict=True) for own in entries)
    return list(numbers), [sparse.csr_array((x, (i, j)), shape) for x, i, j in parts]
