"""A run towards a ground or excited state: its plan, its state, its loop and its diagnosis.

It imports only `driving` and the rooms below that. It makes no choice by trial.
"""
