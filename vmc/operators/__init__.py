"""Operators and Hamiltonians, with their local energies and the moves that fit them.

It imports only `spaces` and the rooms below that.
"""
