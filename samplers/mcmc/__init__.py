"""Markov chains: moves, kernels, and error bars that allow for autocorrelation.

It imports only `support`.
"""
