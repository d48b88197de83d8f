"""Probability with no physics: Markov chains and their statistics."""

from samplers.statistics import Statistics, chain_statistics

__all__ = ["Statistics", "chain_statistics"]
