"""A table of whole numbers, as a field of a Flax module."""

from collections.abc import Iterator
from typing import Any

import numpy as np


class Rows:
    """It reads as a tuple of tuples. Flax would copy that, entry by entry, at every call."""

    def __init__(self, array: np.ndarray) -> None:
        self._rows = tuple(map(tuple, array.tolist()))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return iter(self._rows)

    def __eq__(self, other: Any) -> bool:
        return self._rows == (other._rows if isinstance(other, Rows) else other)

    def __hash__(self) -> int:
        return hash(self._rows)

    def __repr__(self) -> str:
        return repr(self._rows)
