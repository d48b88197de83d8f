"""The compiled step, a stage made ready for it, and the measurement of the energy.

It imports only `exact`, `sampling`, `optimizers` and the rooms below those.
"""
