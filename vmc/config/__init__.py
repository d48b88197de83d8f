"""From a TOML config to the objects of the Python interface, and back with defaults filled in.

It imports only `storage` and the rooms below that. `file` and `changes` need no JAX.
"""
