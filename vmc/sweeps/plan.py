"""The [sweep] table, and the runs that it stands for."""

import copy
import dataclasses
import hashlib
import itertools
import json
import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from vmc.config.file import EVOLUTION, RUN_TABLES, is_evolution, set_key
from vmc.support.checks import Count, Index, Real, Settings, pick, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, optional_settings, section, spelling_in, take

MAX_RUNS = 10_000
LONGEST_NAME = 80
PHYSICAL = ("hamiltonian", "lattice")
# Keys that change how well a level is found, and not which.
METHOD_KEYS = ["seed", "effort", "lanczos", "gfmc"]
METHOD_KEYS += ["ansatz", "sampler", "optimizer", "stages", "early_stopping"]
OPTIONS = ["points", "workers", "warm_start", "both_ways", "search", "slurm"]
# The only key beside [sweep] where a Python function takes the place of a config.
FUNCTION = "function"
BACK = "_back"

# sbatch reads its options line by line, so quoting cannot protect a line break.
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$"), "one line of text"]
Clock = Annotated[str, Field(pattern=r"^(\d+-)?\d+:\d\d:\d\d$"), 'a time such as "12:00:00"']
Commands = Annotated[list[str], "a list of shell commands"]
Flags = Annotated[
    dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Literal[True] | int | Line],
    'a table of sbatch options, such as {mail-type = "FAIL"}',
]
Points = Annotated[list[dict[str, Any]], "tables under [[sweep.points]]"]
Wanted = Annotated[dict[str, Any] | None, "a table under [sweep.measure]"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range(Settings):
    """Values from `low` to `high`, both included.

    low, high: the ends. In a search, two whole ends give whole numbers.
    count: the number of values. A grid needs it, and without it a search draws anywhere.
    log: whether they are evenly spaced in the logarithm.
    """

    low: Index | Real
    high: Index | Real
    count: Count | None = None
    log: bool = False

    def __post_init__(self) -> None:
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        super().__post_init__()
        for end in ("low", "high"):
            object.__setattr__(self, end, (int if whole else float)(getattr(self, end)))
        if self.low >= self.high or (self.log and self.low <= 0):
            raise InputError("low must be below high, and above 0 if log = true. Correct them.")
        _check_size(self.count or 0)

    def spaced(self, count: int) -> list[float]:
        low, high = (math.log(x) if self.log else x for x in (self.low, self.high))
        parts = max(count - 1, 1)
        values = [((parts - k) * low + k * high) / parts for k in range(count)]
        return [float(f"{math.exp(x) if self.log else round(x, 14):.12g}") for x in values]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Settings):
    """A search, in which Optuna draws each run's keys from their lists and ranges.

    trials: the number of runs. Raise it to search on.
    minimize: what makes a trial good.
    prune: whether to stop trials that do worse than the others did.
    """

    trials: Count
    minimize: Literal["energy", "v_score"] = "energy"
    prune: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slurm(Settings):
    """A Slurm job array, which takes the place of local processes.

    partition: by default the cluster's own.
    time: the limit of one job, in minutes or as "hours:minutes:seconds".
    gpus, cpus: of one job, on one node.
    memory: of one job, as in "16G".
    notice: a job saves and is requeued this many seconds before its limit, or a quarter of `time`
        if that is less. Make it longer than a step.
    runs_per_job: the runs that a job does in turn. A warm-started scan is always one job.
    setup: shell commands to run first, such as ["module load cuda"].
    options: other options of sbatch, such as {account = "physics", qos = "long"}.
    """

    partition: Line | None = None
    time: Count | Clock = 60
    gpus: Index = 0
    cpus: Count = 1
    memory: Line | None = None
    notice: Count = 120
    runs_per_job: Count = 1
    setup: Commands = dataclasses.field(default_factory=list)
    options: Flags = dataclasses.field(default_factory=dict)

    @property
    def minutes(self) -> int:
        if isinstance(self.time, int):
            return self.time
        days, hours, minutes, seconds = [0, *map(int, re.split("[-:]", self.time))][-4:]
        return max(60 * (24 * days + hours) + minutes + (seconds > 0), 1)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """base: the config without [sweep]. axes: by dotted key. listed: crossed with the axes.

    measure: the table [sweep.measure], if there is one.
    """

    base: Table
    axes: dict[str, list[Any] | Range]
    listed: list[Table]
    workers: int | None
    warm_start: str | None
    both_ways: bool
    search: Search | None
    slurm: Slurm | None
    measure: Table | None = None

    @property
    def varies_hamiltonian(self) -> bool:
        return any(key.casefold().startswith(PHYSICAL) for key in self.axes)

    def grid(self) -> dict[str, Table]:
        """The points by the names of their folders, which do not change as a sweep grows.

        With `both_ways`, each has a second folder for the way back.
        """
        lists = [axis for axis in self.axes.values() if isinstance(axis, list)]
        points = (
            own | dict(zip(self.axes, values, strict=True))
            for own in self.listed or [{}]
            for values in itertools.product(*lists)
        )
        named = {_name(point): point for point in points}
        backwards = reversed(named.items()) if self.both_ways else []
        return named | {name + BACK: point for name, point in backwards}

    def corner(self, index: int) -> Table:
        """The first (0) or last (−1) value of every axis."""
        return {
            key: (axis if isinstance(axis, list) else [axis.low, axis.high])[index]
            for key, axis in self.axes.items()
        }

    def config(self, point: Table) -> Table:
        config = copy.deepcopy(self.base)
        for key, value in point.items():
            set_key(config, key, copy.deepcopy(value))
        if self.search:  # Trials rank by their variational energies, so a projection is wasted.
            config.setdefault(spelling_in(config, "gfmc"), False)
        return config

    def chains(self, points: dict[str, Table]) -> list[list[str]]:
        """Runs that follow one another, each from the parameters of the one before."""
        if self.warm_start is None:
            return [[name] for name in points]
        chains: dict[tuple[str, bool], list[str]] = {}
        for name, point in points.items():
            others = {key: value for key, value in point.items() if key != self.warm_start}
            chains.setdefault((_name(others), name.endswith(BACK)), []).append(name)
        return list(chains.values())


def is_method_key(key: str) -> bool:
    return key.casefold().split(".")[0] in METHOD_KEYS


def read_sweep(config: Table) -> Sweep:
    base = dict(config)
    with section({"sweep": take(base, "sweep", {})}, "sweep") as table:
        search, slurm = _settings(table, "search", Search), _settings(table, "slurm", Slurm)
        workers = validate("workers", take(table, "workers"), Count | None)
        listed = [_dotted(own) for own in validate("points", take(table, "points", []), Points)]
        measure = None if FUNCTION in base else validate("measure", take(table, "measure"), Wanted)
        warm_start = take(table, "warm_start")
        both_ways = validate("both_ways", take(table, "both_ways", False), bool)
        if both_ways and warm_start is None:
            raise InputError("both_ways needs a key to go along. Name it as warm_start.")
        for key in [] if FUNCTION in base else itertools.chain(_dotted(table), *listed):
            pick("The key", key.split(".")[0], [*RUN_TABLES, EVOLUTION, *OPTIONS, "measure"])
        axes = {key: _axis(key, value, search) for key, value in _dotted(table).items()}
        keys = list(dict.fromkeys(itertools.chain(axes, *listed)))
        if not keys:
            raise InputError('names no key to vary. Add a line such as "hamiltonian.h" = [0.5, 1].')
        for own in listed or [{}]:
            if len({key.casefold() for key in (*own, *axes)}) < len(own) + len(axes):
                raise InputError(f"A key of {[*own, *axes]} is given twice. Keep one.")
        warm_start = None if warm_start is None else pick("warm_start =", warm_start, keys)
        if is_evolution(base) and (search or warm_start):
            raise InputError("search and warm_start are for ground states. Remove them.")
        if is_evolution(base) and measure is not None:
            raise InputError("measure is for ground states. Move its keys to [evolution.measure].")
        if search:
            _check_search(search, keys, bool(listed or warm_start))
        else:
            copies = max(len(listed), 1) * (1 + both_ways)
            _check_size(copies * math.prod(map(len, axes.values())))  # type: ignore[arg-type]
        return Sweep(base, axes, listed, workers, warm_start, both_ways, search, slurm, measure)


def _settings(table: Table, name: str, kind: Any) -> Any:
    given = take(table, name)
    return optional_settings({} if given is None else {name: given}, name, kind)


def _dotted(table: Table, prefix: str = "") -> Table:
    """TOML nests a dotted key unless it is in quotes."""
    flat: Table = {}
    for key, value in table.items():
        nested = isinstance(value, dict) and not {"low", "high"} & {*map(str.casefold, value)}
        flat |= _dotted(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _axis(key: str, value: Any, search: Search | None) -> list[Any] | Range:
    if isinstance(value, list) and value:
        return value
    if isinstance(value, dict):
        span = _settings({key: value}, key, Range)
        if span.count or search:
            return span.spaced(span.count) if span.count else span
    raise InputError(
        f"{key} = {value!r} is not valid. Use a list of values, or {{low = 0.5, high = 2, count = "
        "7}. Only with [sweep.search] may count be left out."
    )


def _check_search(search: Search, keys: list[str], has_order: bool) -> None:
    _check_size(search.trials)
    if has_order:
        raise InputError("A search picks its own points. Remove points and warm_start.")
    physical = [key for key in keys if key.casefold().startswith(PHYSICAL)]
    if physical and search.minimize == "energy":
        raise InputError(
            f"{physical[0]} changes the Hamiltonian, so the trials' energies cannot be compared. "
            "Search one Hamiltonian at a time."
        )


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"{runs:,} runs are past the limit of {MAX_RUNS:,}. Split the sweep.")


def _name(point: Table) -> str:
    """The same for 1 and 1.0."""
    point = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in point.items()}
    text = ",".join(f"{key.split('.')[-1]}={value}" for key, value in sorted(point.items()))
    digest = hashlib.sha256(json.dumps(point, sort_keys=True, default=str).encode()).hexdigest()
    readable = re.sub(r"[^A-Za-z0-9.,=-]+", "_", re.sub(r"[\[\]' ]", "", text))
    return f"{readable[:LONGEST_NAME]}_{digest[:8]}"
