"""Traced programs with random sites: plates, scores and surrogate losses.

It imports only `support`.
"""
