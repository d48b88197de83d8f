"""Probability with no physics: Markov chains, random sites, unbiased estimators and densities."""

from samplers import bijectors, distributions
from samplers.density.derive import log_prob
from samplers.density.rules import register_inverse
from samplers.mcmc.statistics import Statistics, chain_statistics
from samplers.mcmc.targets import Evaluation, Proposal
from samplers.programs.plates import plate
from samplers.programs.sites import sample
from samplers.programs.surrogate import surrogate_loss

__all__ = [
    "Evaluation",
    "Proposal",
    "Statistics",
    "bijectors",
    "chain_statistics",
    "distributions",
    "log_prob",
    "plate",
    "register_inverse",
    "sample",
    "surrogate_loss",
]
