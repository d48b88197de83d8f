"""Where a step's configurations come from: the samplers' settings, and their batches.

It imports only `models`, `symmetry` and the rooms below those.
"""
