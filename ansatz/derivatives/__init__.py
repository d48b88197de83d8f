"""Derivatives of log ψ over batches of configurations.

It imports only `core` and `numerics`.
"""
