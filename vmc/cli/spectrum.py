"""`vmc spectrum`: a spectrum for each operator that its options name."""

import functools
from pathlib import Path
from typing import Any

from vmc.cli.measure import by_name
from vmc.runs.load import Run
from vmc.runs.spectrum import spectrum_of_run
from vmc.support import activity
from vmc.support.errors import InputError
from vmc.sweeps.each_run import for_each_run


def print_spectra(folder: Path, operators: list[str], terms: list[str], **options: Any) -> None:
    """operators: names such as Sz, or NAME=TEXT. terms: NAME=KEYS."""
    own = by_name("--operator", [text for text in operators if "=" in text])
    of_terms = by_name("--term", terms)
    if shared := own.keys() & of_terms.keys():
        raise InputError(f"Two operators have the name {min(shared)}. Give each its own.")
    asked: list[tuple[str | None, Any]] = [(None, text) for text in operators if "=" not in text]
    for name, operator in [*asked, *own.items(), *of_terms.items()] or [(None, None)]:
        task = functools.partial(_print_one, operator=operator, name=name, **options)
        for_each_run(folder, task, verbose=True)


def _print_one(run: Run, **options: Any) -> None:
    spectrum, file = spectrum_of_run(run, **options)
    print(*spectrum.lines(), f"saved in {file}", sep="\n", flush=True)
    activity.spoke()
