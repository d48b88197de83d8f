"""Means over the lattice's symmetries, of correlations with the first of some places.

The mean of ⟨B₀B⟩ would take every pair of places. So each block of chains measures one image of the
operators at a time, and goes through the group from a random start. The blocks stay independent,
and the jackknife counts the scatter between the images.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from ansatz.core.particle_signs import ParticleImages
from ansatz.derivatives.batched import log_amplitudes
from vmc.observables.jackknife import BLOCKS, Draw
from vmc.observables.operator_table import Image, OperatorTable
from vmc.operators.algebra import Operator
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.full_group import FullGroup
from vmc.symmetry.transformations import Transformation

COMPARED_CONFIGS = 256
# Amplitudes this close are equal: of samples, far within their noise, and of a sum.
SAME = (1e-4, 1e-7)


class Images:
    """Operators that no rotation of all spins changes, such as Sᵢ·Sⱼ, and their images."""

    def __init__(
        self, operators: list[Operator], space: SpinSpace, group: FullGroup | None
    ) -> None:
        self._table, self._space = OperatorTable.of(operators, space), space
        self._group = group or FullGroup(space.n_sites // space.modes_per_site, of_spins=False)
        self._moving: FullGroup | None = None

    def block_sums(self, draw: Draw) -> np.ndarray:
        """With axes (block, the operators themselves or their mean image, operator)."""
        if draw.is_sum:
            group = self._what_moves(draw)
        else:  # Only the trained state is sampled.
            group = self._moving = self._moving or self._what_moves(draw)
        own = self._block_sums(draw, [0] * draw.blocks, group)  # One program serves both.
        if draw.is_sum or len(group) == 1:
            others = (self._block_sums(draw, [k], group) for k in range(1, len(group)))
            return np.stack([own, sum(others, own) / len(group)], axis=1)
        starts = np.random.default_rng(draw.seed).integers(len(group), size=BLOCKS)
        return np.stack([own, self._block_sums(draw, starts + draw.number, group)], axis=1)

    def _block_sums(self, draw: Draw, numbers: Iterable[int], group: FullGroup) -> np.ndarray:
        return self._table.block_sums(draw, self._image([*map(group.element, numbers)]))

    def _image(self, elements: Sequence[Transformation]) -> Image:
        modes = np.array([self._space.on_modes(g.sites) for g in elements], np.int32)
        angles = np.array([g.angles.repeat(self._space.modes_per_site) for g in elements])
        conjugates = np.array([g.conjugates for g in elements])
        return Image(modes, angles, conjugates)

    def _what_moves(self, draw: Draw) -> FullGroup:
        """Without the layers that keep the state, as all do if it is exact and not degenerate."""
        rng, chances = np.random.default_rng(0), draw.weights / draw.weights.sum()
        configs = draw.configs[rng.choice(len(chances), COMPARED_CONFIGS, p=chances)]
        logs = np.asarray(log_amplitudes(draw.psi, configs), complex)
        signs = ParticleImages(
            self._space.is_fermionic, None, None, boson_stride=self._space.boson_stride
        )

        def keeps(g: Transformation) -> bool:
            modes, angles, conjugates = (part[0] for part in self._image([g]))
            images = configs[:, modes]
            found = logs + 1j * (signs.angle(modes, images) - images @ angles / 2)
            found = found.conj() if conjugates else found
            with np.errstate(all="ignore"):
                ratios = np.exp(np.asarray(log_amplitudes(draw.psi, images), complex) - found)
                deviations = abs(ratios - np.exp(1j * np.angle(ratios[0])))
                return bool((deviations < SAME[draw.is_sum]).all())

        layers = self._group.layers
        moves = [not all(map(keeps, elements[1:])) for _, elements in layers]
        # The last one may send the others to each other, so it goes only with them.
        left = [x for x, stays in zip(layers[:-1], moves, strict=False) if stays]
        return dataclasses.replace(self._group, layers=(*left, *layers[-1:]) if any(moves) else ())
