"""What the figures share."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

PANEL = (4.6, 3.3)
MOST_COLUMNS = 3
# Users' text in a label is not mathematics.
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


class Plot(NamedTuple):
    """name: of its files."""

    name: str
    caption: str
    figure: Figure


def panels(count: int) -> tuple[Figure, list[Any]]:
    columns = 2 if count == 4 else min(count, MOST_COLUMNS)
    rows = -(-count // columns)
    figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def logarithmic(axis: Any) -> None:
    """With plain tick labels, which need no mathematics."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    low, high = axis.get_view_interval()
    digits = "23456789" if high < 4 * low else "25" if high < 100 * low else ""
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:.0e}"[0] in digits else "")


def numbers(values: Any) -> np.ndarray:
    """With NaN for JSON's null."""
    return np.array(values, float)
