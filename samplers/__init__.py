"""Probability with no physics: Markov chains, random sites, and unbiased estimators."""

from samplers import distributions
from samplers.plates import plate
from samplers.sites import sample
from samplers.statistics import Statistics, chain_statistics
from samplers.surrogate import surrogate_loss

__all__ = [
    "Statistics",
    "chain_statistics",
    "distributions",
    "plate",
    "sample",
    "surrogate_loss",
]
