"""The signs and phases that come with moving particles: of fermions, and of twisted boundaries.

An entry of a configuration of fermions is 1 for an occupied mode and −1 for an empty one. Its
state is the product of c† over the occupied modes, lowest first. Arrays may be NumPy's or JAX's.

Beside bosons, each site has `boson_stride` entries, of which the last is theirs. It is otherwise 0.
"""

from typing import Any, NamedTuple

import numpy as np


def fermion_modes(modes: Any, boson_stride: int) -> Any:
    """Whether each of these modes holds fermions."""
    return (modes + 1) % boson_stride != 0 if boson_stride else modes >= 0


def occupied(configs: Any, boson_stride: int = 0) -> Any:
    """Whether each mode holds a fermion."""
    return (configs > 0) & fermion_modes(np.arange(configs.shape[-1]), boson_stride)


def strings(configs: Any, boson_stride: int = 0) -> Any:
    """For each mode of fermions, −1 if an odd number of those below it are occupied, and else 1."""
    is_occupied = occupied(configs, boson_stride).astype(configs.dtype)
    is_odd = (is_occupied.cumsum(axis=-1, dtype=configs.dtype) - is_occupied) % 2
    return 1 - 2 * is_odd * fermion_modes(np.arange(configs.shape[-1]), boson_stride)


def move_signs(configs: Any, moves: Any, boson_stride: int) -> Any:
    """The `flipping_sign` of each move of a table, with axes (batch, move)."""
    is_flipped = (moves.shifts != 0) & fermion_modes(moves.sites, boson_stride)
    return flipping_sign(strings(configs, boson_stride)[:, moves.sites], moves.sites, is_flipped)


def flipping_sign(strings_there: Any, modes: Any, is_flipped: Any) -> Any:
    """Of applying c + c† to distinct modes in turn. The last axis of each argument lists them."""
    sign = 1
    for k in range(modes.shape[-1]):
        own = strings_there[..., k]
        for earlier in range(k):
            is_passed = is_flipped[..., earlier] & (modes[..., earlier] < modes[..., k])
            own = own * (1 - 2 * is_passed.astype(own.dtype))
        sign = sign * (1 + (own - 1) * is_flipped[..., k])
    return sign


class ParticleImages(NamedTuple):
    """What makes a permutation g a symmetry of particles: (Uψ)(s) = exp(i·angle) ψ(s[g]).

    gauge: for twisted boundaries, the φ of each mode for which ψ / exp(i φ·n) is periodic.
    example: a configuration, if all have the same number of particles.
    modulus: if H changes that number, by multiples of this, those multiples take no common turn.
    most: the most particles in a mode.
    """

    are_fermions: bool
    gauge: tuple[float, ...] | None
    example: tuple[int, ...] | None
    modulus: int = 0
    most: int = 1
    boson_stride: int = 0

    def turns(self, permutation: Any) -> Any:
        """The angle that a particle in each mode of the image adds."""
        gauge = permutation.__array_namespace__().asarray(self.gauge)
        return gauge[permutation] - gauge

    def common_turn(self, permutation: Any, entry_sums: Any) -> Any:
        """The part of the angle that H's pairs must not get, from the sum of a configuration."""
        numbers = (entry_sums + self.most * len(permutation)) // 2
        return self.turns(permutation)[0] * (numbers - numbers % self.modulus)

    def angle(self, permutation: Any, images: Any) -> Any:
        """For the images s[g] under one permutation, with axes (batch, mode)."""
        xp = images.__array_namespace__()
        angle = xp.zeros(len(images), dtype=float)
        if self.are_fermions:
            filled = occupied(images, self.boson_stride).astype(np.float32)
            is_reordered = xp.triu(permutation[:, None] > permutation).astype(np.float32)
            swaps = ((filled @ is_reordered) % 2 * filled).sum(axis=-1)
            angle = np.pi * (swaps % 2).astype(float)
        if self.modulus:
            angle = angle - self.common_turn(permutation, images.sum(axis=-1))
        return angle if self.gauge is None else angle + images @ self.turns(permutation) / 2

    def keeps_real(self, permutations: np.ndarray, coefficients: np.ndarray) -> bool:
        """Whether each coefficient times exp(i·angle) is real at every configuration."""
        if self.gauge is not None:
            turns = self.turns(permutations)
            if self.example is None or abs(np.sin(turns - turns[:, :1])).max() > 1e-9:
                return False
            angles = (np.array(self.example)[permutations] * turns).sum(axis=1) / 2
            coefficients = coefficients * np.exp(1j * angles)
        return bool(abs(coefficients.imag).max() < 1e-9)
