"""Spaces of configurations: what a site may hold, and which charges are fixed.

It imports only `support` and `lattices`.
"""
