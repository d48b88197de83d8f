"""Correlator product states: a table of amplitudes on each cluster of sites."""
