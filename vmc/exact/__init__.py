"""What is known of a Hamiltonian without training: diagonalisation, theorems and mean fields.

It imports only `models`, `symmetry` and the rooms below those.
"""
