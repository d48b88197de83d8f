"""Values that are computed only if the density turns out to need them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer


class Lazy:
    """`function` of the parents' values.

    fixed: whether it follows from concrete constants alone, and so can be known while tracing.
    """

    def __init__(self, function: Callable[..., Any], *parents: "Lazy", fixed: bool = True) -> None:
        self._function, self._parents = function, parents
        self.fixed: bool = fixed and all(parent.fixed for parent in parents)
        self._results: dict[bool, Any] = {}

    @classmethod
    def of(cls, value: Any, fixed: bool = False) -> "Lazy":
        return cls(lambda: value, fixed=fixed and not isinstance(value, Tracer))

    def __getitem__(self, index: int) -> "Lazy":
        return Lazy(lambda values: values[index], self)

    def get(self) -> Any:
        return self._evaluate(False)

    def concrete(self) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.asarray(self._evaluate(True))

    def _evaluate(self, concrete: bool) -> Any:
        """Without recursion, since an unrolled scan makes long chains."""
        stack = [self]
        while stack:
            lazy = stack[-1]
            if missing := [parent for parent in lazy._parents if concrete not in parent._results]:
                stack += missing
            elif concrete not in stack.pop()._results:
                arguments = (parent._results[concrete] for parent in lazy._parents)
                lazy._results[concrete] = lazy._function(*arguments)
        return self._results[concrete]
