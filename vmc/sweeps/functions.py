"""`vmc.sweep`: a Python function over a grid, in the processes and jobs of a config's sweep."""

import inspect
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import tomli_w

from vmc.support.checks import validate
from vmc.support.errors import InputError
from vmc.support.signals import GRACE, stopping_like_python
from vmc.support.tables import Table, mapped, without_none
from vmc.sweeps.driver import run_sweep
from vmc.sweeps.plan import FUNCTION, OPTIONS, read_sweep
from vmc.sweeps.records import COLUMNS
from vmc.sweeps.results import SweepResults, load_sweep

SUPPLIED = ("out", "start_from")


def sweep(
    function: Callable[..., Any],
    grid: Mapping[str, Any],
    *,
    out: str | os.PathLike[str],
    points: Sequence[Table] = (),
    workers: int | None = None,
    warm_start: str | None = None,
    both_ways: bool = False,
    slurm: Table | None = None,
    wait: bool = True,
) -> SweepResults:
    """Call `function(**point)` for each combination of the grid's values that `out` still lacks.

    function: what it returns joins the table: a result, a number, or a dict of numbers and
        estimates. With an argument `out` it gets its point's folder, to pass on to `ground_state`.
    grid: the values of each argument.
    points, workers, warm_start, both_ways, slurm: as the keys of [sweep]. With `warm_start` the
        function also gets `start_from`.
    wait: whether to wait for Slurm's jobs to end.
    """
    if not isinstance(grid, Mapping):
        raise InputError(f'grid = {grid!r} is not valid. Use a dict, such as {{"h": [0.5, 1]}}.')
    arguments = {*grid, *(key for point in points for key in point)}
    if taken := arguments & {*OPTIONS, *SUPPLIED, *COLUMNS}:
        raise InputError(f"The name {min(taken)} has a meaning in a sweep. Rename the argument.")
    options: Table = {"workers": workers, "warm_start": warm_start, "slurm": slurm}
    options |= {"points": list(points) or None, "both_ways": both_ways or None}
    table = mapped({**grid, **without_none(options)}, _plain)
    config = {FUNCTION: getattr(function, "__name__", type(function).__name__), "sweep": table}
    try:
        tomli_w.dumps(config)
    except TypeError as error:
        raise InputError(
            f"{error}. A grid holds numbers, text, flags and lists of those."
        ) from None
    _check_arguments(function, list(read_sweep(config).grid().values()), bool(warm_start))
    with stopping_like_python(GRACE + 5) as stop:  # Its workers are the first to stop.
        run_sweep(
            config, Path.cwd(), Path(out), validate("wait", wait, bool), stop, _packed(function)
        )
    return load_sweep(out)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, range | tuple) else value


def _check_arguments(function: Any, points: list[Table], is_warm: bool) -> None:
    try:
        signature = inspect.signature(function)
        supplied = SUPPLIED if is_warm else {"out"} & signature.parameters.keys()
        for point in points:
            signature.bind(**point, **dict.fromkeys(supplied))
    except TypeError as error:
        also = ", and with warm_start also out and start_from" if is_warm else ""
        raise InputError(
            f"The function does not fit the grid: {error}. It takes each key of the grid{also}."
        ) from None


def _packed(function: Any) -> bytes:
    try:
        return cloudpickle.dumps(function)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The function cannot be sent to another process: {error}. Create such objects "
            "inside it."
        ) from None
