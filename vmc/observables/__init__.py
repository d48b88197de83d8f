"""Expectation values in a trained state, each with an error bar.

It imports only `engine` and the rooms below that, and so sees states and never folders.
"""
