"""The measured pages and the README's figures, from the templates in pages/ and the results.

In a template, `run(COMMAND)` and `timed(COMMAND)` give the lines that a benchmark printed, or none
if it has not run. Each call also tells the command that this benchmark is needed.
"""

import functools
import re
import statistics
import tomllib
from pathlib import Path

import jinja2
import results
from results import ROOT, Benchmark, Result
from summaries import (
    Lines,
    best_step,
    duration,
    fixed,
    number,
    seconds_to_goal,
    tally,
    with_error,
    with_estimated_verdicts,
)

PAGES = ("energies", "calibration", "speed", "spectra", "evolution")
MODELS = tomllib.loads((ROOT / "scripts/benchmarks/suite/models.toml").read_text("utf-8"))
IN_README = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)
FILTERS = (statistics.median, number, fixed, duration)
FUNCTIONS = (with_error, best_step, seconds_to_goal, tally, with_estimated_verdicts)


def rendered(name: str, stored: dict[str, Result]) -> tuple[str, list[Benchmark]]:
    """A page, and the benchmarks that it needs."""
    needed: dict[Benchmark, None] = {}

    def lines_of(command: str, is_timed: bool) -> Lines:
        needed[Benchmark(command, is_timed)] = None
        return stored[command]["lines"] if command in stored else []

    def suite(group: str, options: str = "") -> Lines:
        names = [name for name, x in MODELS.items() if x["group"] == group]
        commands = (f"suite/run_suite.py {name} --out OUT {options}".strip() for name in names)
        return [line for command in commands for line in lines_of(command, False)]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {function.__name__: function for function in FILTERS}
    environment.globals |= {function.__name__: function for function in FUNCTIONS}
    environment.globals |= {
        "run": functools.partial(lines_of, is_timed=False),
        "timed": functools.partial(lines_of, is_timed=True),
        "suite": suite,
        "used": lambda: [stored[x.command] for x in needed if x.command in stored],
        "lacking": lambda: [x.command for x in needed if x.command not in stored],
    }
    text = environment.get_template(f"{name}.md.jinja").render()
    return re.sub(r"\n{3,}", "\n\n", text), list(needed)


def benchmarks() -> list[Benchmark]:
    return list(dict.fromkeys(x for name in (*PAGES, "readme") for x in rendered(name, {})[1]))


def files() -> dict[Path, str]:
    stored, readme = results.stored(), ROOT / "README.md"
    pages = {ROOT / f"docs/measured/{name}.md": rendered(name, stored)[0] for name in PAGES}
    figures = rendered("readme", stored)[0]
    return pages | {readme: IN_README.sub(lambda _: figures, readme.read_text("utf-8"))}


def write() -> None:
    for path, text in files().items():
        path.write_text(text, "utf-8")
