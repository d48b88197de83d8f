"""Pair states of spins ½, and the mean fields that they start from."""
