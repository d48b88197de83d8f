"""Variational Monte Carlo: lattices, Hamiltonians, optimisers and the run.

The public names are in `__init__.pyi`. They load on first use, so that the command starts quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
