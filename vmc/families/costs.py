"""What a built-in model costs, in seconds of one fast core, from its size alone.

Defaults are sized by these figures and never by the clock, so that a run is the same anywhere.
"""

import math
from typing import NamedTuple

from vmc.operators.on_lattice import LatticeHamiltonian

MICROSECOND = 1e-6
# The time and the parameters of a complex model, against a real one's.
COMPLEX = 3
# Of a step's time, what a measurement takes, which has no gradient to find.
MEASURING_SHARE = 0.7
# Per second, in a product of large matrices.
MULTIPLICATIONS = 2e10


class Cost(NamedTuple):
    """Of one sample: its sweep, and its energy and gradient in one image.

    solver: of any method that finds the state before a stage's first step.
    """

    sweep: float
    image: float
    parameters: int
    solver: float = 0.0

    @classmethod
    def of(cls, sweep: float, image: float, parameters: float) -> "Cost":
        """From microseconds."""
        return cls(MICROSECOND * sweep, MICROSECOND * image, math.ceil(parameters))

    def per_sample(self, images: int, samples: int = 512) -> float:
        """With its share of the natural gradient."""
        side = min(self.parameters, samples)
        solve = side * (self.parameters + side**2 / samples / 2) / MULTIPLICATIONS
        return self.sweep + images * self.image + solve


def weight_of(dtype: str | None) -> int:
    return COMPLEX if str(dtype).startswith("complex") else 1


def feature_count(hamiltonian: LatticeHamiltonian) -> int:
    """The inputs of a network: one fewer on each site than it has levels."""
    return hamiltonian.space.n_sites * (hamiltonian.space.levels - 1)
