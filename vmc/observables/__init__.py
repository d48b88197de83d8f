"""Expectation values in a trained state, each with an error bar."""
