"""From a gradient to new parameters: the optimisers' settings, the geometric solve and Optax.

It imports only `models`, `symmetry` and the rooms below those.
"""
