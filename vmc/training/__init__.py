"""A run towards a ground or excited state: its request, its plan, its steps and its verdict.

It imports only `families`, `observables` and the rooms below those.
"""
