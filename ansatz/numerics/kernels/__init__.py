"""Kernels for a CPU. They import Numba, which is slow, so they are imported only when used."""
