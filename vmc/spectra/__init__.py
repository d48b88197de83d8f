"""Dynamical structure factors and spectral functions, from the excitations of a trained state."""
