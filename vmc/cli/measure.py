"""`vmc measure`: its options as the arguments of `vmc.measure`, and its file."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vmc.config.expressions import function_in, operator_in, order_in
from vmc.runs.load import as_trained
from vmc.runs.measured_folder import measure_into
from vmc.storage.folder import OBSERVABLES, RunFolder
from vmc.support import activity
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.sweeps.records import SweepFolder, runs_in
from vmc.sweeps.results import load_sweep
from vmc.sweeps.table import print_measured


def parsed_options(
    only: list[str] | None,
    named: dict[str, list[str] | None],
    region: list[str] | None,
    precisions: list[str],
) -> Table:
    """named: the texts of each option that takes NAME=TEXT, by its name."""
    options: Table = {
        f"{name}s": by_name(f"--{name}", texts or []) for name, texts in named.items()
    }
    if only:
        groups = [group for text in only for group in text.split(",")]
        options["groups"] = [group for group in groups if group.strip().casefold() != "none"]
    if region:
        options["region"] = [site for text in region for site in _sites(text)]
    if precisions:
        goals = {name.strip(): goal for name, _, goal in (p.rpartition("=") for p in precisions)}
        if len(goals) < len(precisions):
            raise InputError("--precision gives the same observables two errors. Keep one.")
        if "" in goals and len(goals) > 1:
            raise InputError("--precision takes one number for all, or names. Give each a name.")
        options["precision"] = goals[""] if goals.keys() == {""} else goals
    return options


def by_name(flag: str, texts: list[str]) -> Table:
    """What each NAME=TEXT of an option stands for. The text is parsed, and never run."""
    read, example = NAMED_OPTIONS[flag]
    found = {}
    for text in texts:
        name, equals, rest = (part.strip() for part in text.partition("="))
        try:
            if not (name and equals):
                raise InputError("It has no name.")
            if name in found:
                raise InputError("Another has the same name.")
            found[name] = read(rest)
        except (InputError, tomllib.TOMLDecodeError) as error:
            cause = str(error).rstrip(".")
            raise InputError(
                f"{flag} {text!r} is not valid. {cause}. An example: {example}"
            ) from None
    return found


def _term(text: str) -> Table:
    table = text if text.startswith("{") else f"{{{text}}}"
    return tomllib.loads(f"term = {table}")["term"]


NAMED_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "--operator": (operator_in, '"zz=Z(0) @ Z(3) + 0.5 * X(1)"'),
    "--term": (_term, "\"bond={operators='S.S', shell=1}\""),
    "--order": (order_in, '"neel=S at pi, pi"'),
    "--function": (function_in, '"spread=mean(x**2)"'),
}


def _sites(text: str) -> list[int]:
    parts = [re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", p) for p in re.findall(r"[^\s,\[\]]+", text)]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(spans) < len(parts) or not all(spans):
        raise InputError(f"--region {text} is not valid. List sites from 0, as in 0-3,8,9.")
    return [site for span in spans for site in span]


def measure_folder(path: Path, **options: Any) -> None:
    """Of a sweep, each run that can be measured is, before any that cannot is an error."""
    if not (runs := runs_in(path)):
        raise InputError(f"No run of the sweep {path} has finished. See vmc status.")
    failures, said, names = [], set[str](), list[str]()
    for run in runs:
        try:
            RunFolder(run).observables()
            with full_precision():
                trained = as_trained(run)
        except InputError as error:
            failures.append(str(error))
            continue
        observables, notes = measure_into(run, trained, options)
        if run == path:
            shown = [str(observables)]
        else:  # A sweep says each symmetry once.
            shown = [f"warning: {warning}" for warning in observables.warnings]
            shown += [f"symmetry: {x}" for x in observables.symmetry if x not in said]
            said.update(observables.symmetry)
        print(*shown, *notes, f"saved in {run / OBSERVABLES}", sep="\n", flush=True)
        names += observables
        activity.spoke()
    if SweepFolder(path).holds_sweep:
        (results := load_sweep(path)).save()
        print_measured(results, names)
    if failures:
        raise InputError("\n".join(failures))
