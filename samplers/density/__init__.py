"""Log-densities derived from sampling programs.

It imports only `bijectors` and the rooms below that.
"""
