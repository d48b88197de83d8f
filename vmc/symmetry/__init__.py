"""Symmetry groups, their sectors, and projections of a wavefunction on those.

It imports only `operators` and the rooms below that.
"""
