"""A run's folder: its files, their shapes, and its checkpoints.

It imports only `symmetry` and the rooms below that. `folder` and `file_shapes` need no JAX.
"""
