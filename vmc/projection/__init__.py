"""Green's function Monte Carlo: a trained state, projected towards the ground state.

It imports the rooms below `training`.
"""
