"""Many runs from one config: grids and searches, on local processes or on Slurm.

It imports only `runs` and the rooms below that. Only its workers import JAX.
"""
