"""From a TOML config to the objects of the Python interface, and back with defaults filled in.

It imports `training`, `evolution` and the rooms below. `file` and `changes` need no JAX.
"""
