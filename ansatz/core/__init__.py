"""One interface over every model, its wrappers, and the protocol of a fast update.

It imports only `numerics`.
"""
