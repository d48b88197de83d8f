"""The `vmc` command. JAX is imported only once a command needs it, so that help is instant."""

import contextlib
import fractions
import gc
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from vmc.support.activity import breaking_silence
from vmc.support.blas import ONE_ACCELERATE_THREAD
from vmc.support.errors import InputError, RunError, Stopped
from vmc.support.extras import need_extra
from vmc.support.signals import GRACE, catching_signals, default_signals

COLLECT_AFTER_OBJECTS = 200_000
MOST_LEVELS = 256

app = typer.Typer(
    help="Variational Monte Carlo for quantum lattice models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a sweep.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in optimizer.steps=50."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for this run.")]
SaveEvery = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", min=0, help="The time between checkpoints; by default 2 to 60."
    ),
]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Log to DIR/tensorboard too.")]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 of several listens.")
]
Processes = Annotated[
    int | None, typer.Option(metavar="N", help="The processes of the run; by default srun's tasks.")
]
ProcessId = Annotated[
    int | None, typer.Option(metavar="K", help="The number of this process, from 0.")
]
Operators = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=TEXT", help='An operator, as in "zz=Z(0) @ Z(3)".'),
]
Terms = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=KEYS", help="A term's mean: \"b={operators='S.S', shell=1}\"."),
]
Orders = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=TEXT", help='A squared order parameter: "neel=S at pi, pi".'),
]
Functions = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=TEXT", help='A function of x: "spread=mean(x**2)".'),
]

# Tables that have a command of their own.
COMMANDS = {"sweep": "sweep", "evolution": "evolve"}


@contextlib.contextmanager
def _command(doing: str, stream: Any = "stdout") -> Iterator[None]:
    """What every command shares: its exit statuses, and a word on `stream` when it is slow."""
    # A batch log in an ASCII or Windows code page must not end a run over a "±".
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # Importing and tracing make millions of objects that stay, and each collection walks them.
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    os.environ.update(ONE_ACCELERATE_THREAD)
    try:
        # Ctrl-C would otherwise wait for compiled code to return.
        with default_signals(), breaking_silence(doing, stream):
            yield
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except Stopped as stop:
        print(f"stopped: {stop}", file=sys.stderr)
        raise typer.Exit(75) from None


def _one_run(
    config: Path, overrides: list[str] | None, left_out: Iterable[str] = COMMANDS
) -> dict[str, Any]:
    from vmc.config.file import read_config
    from vmc.support.tables import take

    tables = read_config(config, overrides or [])
    for name in left_out:
        if take(tables, name) is not None:
            warning = f"warning: [{name}] is left out here. Use vmc {COMMANDS[name]} to run it."
            print(warning, file=sys.stderr)
    return tables


def _at_most_one(flag: str, paths: list[Path] | None) -> Path | None:
    """For an option that looks as if it could be repeated. Else all but the last would be lost."""
    if len(set(paths or [])) > 1:
        raise InputError(f"{flag} takes one path, and got several. Repeat the command for each.")
    return paths[0] if paths else None


@contextlib.contextmanager
def _joined(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> Iterator[None]:
    """Set JAX up for a command's one run, which other processes may share."""
    from vmc.support.compile_cache import keep_compiled_programs
    from vmc.support.devices import keep_to_allowed_cores
    from vmc.support.joining import join
    from vmc.support.processes import leaving_on_failure

    keep_compiled_programs()
    keep_to_allowed_cores()
    join(coordinator, processes, process_id)
    with leaving_on_failure():
        yield


def _watching(stop: Any, save_every: float | None, events_in: Path | None) -> Any:
    from vmc.runs.runner import Watching

    events = events_in and events_in / "tensorboard"
    return Watching(
        should_stop=lambda: bool(stop.number), save_every=save_every, tensorboard=events
    )


@app.command()
def init(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A model, such as heisenberg.")
    ] = None,
    example: Annotated[
        bool, typer.Option("--example", help="NAME is an example, such as j1j2_6x6.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default NAME.toml, in this folder.")
    ] = None,
) -> None:
    """Write a first config. With no NAME, list the models and the examples."""
    with _command("reading the models"):
        from vmc.manual.starters import listing, write_starter

        if name is None:
            print(listing())
            return
        config, *modules = write_starter(name, example, out)
        print(f"saved in {' and '.join(map(str, [config, *modules]))}")


def _numbers(flag: str, text: str | None) -> Any:
    """Of an option such as 4,4 or 3/2. A word stays as it is."""
    if text is None or text.isalpha():
        return text
    try:
        if text.lstrip().startswith("["):
            return json.loads(text)
        parts = [fractions.Fraction(part) for part in re.split(r"[,x×\s]+", text.strip())]
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f"{flag} {text} is not valid. Give numbers, with commas between."
        ) from None
    found = [int(part) if part.denominator == 1 else float(part) for part in parts]
    return found if len(found) > 1 else found[0]


@app.command()
def convert(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="An input of mVMC, HPhi, TB2J or Wannier90.")
    ],
    out: Annotated[Path, typer.Option(metavar="CONFIG", help="The config to write.")],
    extent: Annotated[
        str | None, typer.Option(metavar="N,N", help="TB2J, Wannier90: the cells along each axis.")
    ] = None,
    spin: Annotated[
        str | None, typer.Option(metavar="S", help="TB2J: of all magnetic atoms, or of each.")
    ] = None,
    cutoff: Annotated[
        float | None, typer.Option(metavar="Å", help="TB2J, Wannier90: the longest distance kept.")
    ] = None,
    electrons: Annotated[
        str | None, typer.Option(metavar="N", help="Wannier90: on the cluster, or as UP,DOWN.")
    ] = None,
    repulsion: Annotated[
        float | None, typer.Option("--U", metavar="EV", help="Wannier90: within each orbital.")
    ] = None,
    win: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Wannier90: if it is not beside FILE.")
    ] = None,
) -> None:
    """Write a config from another program's input, and print the conventions that were applied."""
    with _command("reading the model"):
        from vmc.conversion.files import convert as converted

        texts = {"extent": extent, "spin": spin, "electrons": electrons}
        options = {name: _numbers(f"--{name}", text) for name, text in texts.items()}
        print(converted(file, out, cutoff=cutoff, U=repulsion, win=win, **options))
        print(f"saved in {out}")


@app.command()
def run(
    config: ConfigPath,
    out: Out,
    overrides: Overrides = None,
    save_every: SaveEvery = None,
    tensorboard: TensorBoard = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Find the ground state variationally, or resume the run that DIR holds."""
    with _command("planning the run"), catching_signals() as stop:
        tables = _one_run(config, overrides)
        from vmc.runs.cores import share_among_cores
        from vmc.runs.training_folder import train_in_folder
        from vmc.support.processes import is_leader

        with _joined(coordinator, processes, process_id):
            share_among_cores(tables, config.parent)
            watching = _watching(stop, save_every, out if tensorboard else None)
            result = train_in_folder(tables, config.parent, out, watching)
        if is_leader():
            print("", *result.lines(f"saved in {out}"), sep="\n")


@app.command()
def evolve(
    config: ConfigPath,
    out: Out,
    overrides: Overrides = None,
    save_every: SaveEvery = None,
    tensorboard: TensorBoard = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Evolve a state in time as the config's [evolution] says, or resume what DIR holds."""
    with _command("planning the evolution"), catching_signals() as stop:
        tables = _one_run(config, overrides, left_out=["sweep"])
        from vmc.runs.evolution_folder import evolve_in_folder
        from vmc.support.processes import is_leader

        with _joined(coordinator, processes, process_id):
            watching = _watching(stop, save_every, out if tensorboard else None)
            result = evolve_in_folder(tables, config.parent, out, watching)
        if is_leader():
            print("", *result.lines(f"saved in {out / 'evolution.csv'}"), sep="\n")
        if result.stalled:
            raise RunError(f"{result.stalled} The curve so far is kept.")


@app.command()
def sweep(
    config: ConfigPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for this sweep.")],
    overrides: Overrides = None,
    wait: Annotated[bool, typer.Option(help="Whether to wait for Slurm jobs to end.")] = True,
) -> None:
    """Do the runs of the config's [sweep] table that DIR still lacks."""
    # Its workers are the first to stop.
    with _command("checking the sweep"), catching_signals(GRACE + 5) as stop:
        from vmc.config.file import read_config
        from vmc.config.trust import is_in_output
        from vmc.sweeps.driver import run_sweep

        if is_in_output(Path.cwd()):  # A new Python would look there for the standard library.
            os.environ["PYTHONSAFEPATH"] = "1"
        run_sweep(read_config(config, overrides or []), config.parent, out, wait, stop)
        from vmc.cli.phase_diagram import print_phase_diagram
        from vmc.phases.diagram import phase_diagram as found_in
        from vmc.storage.folder import RunFolder
        from vmc.sweeps.results import load_sweep

        results = load_sweep(out)
        if any(RunFolder(out / row["folder"]).holds_evolution for row in results.finished):
            return  # Only ground states make a phase diagram.
        if not (diagram := found_in(results)).is_empty:
            print()
            print_phase_diagram(out, diagram)


@app.command()
def status(folder: Folder) -> None:
    """Show how a sweep or a run stands, and bring results.csv up to date."""
    from vmc.sweeps.table import show_status

    with _command("reading the runs"):
        show_status(folder)


@app.command()
def measure(
    folder: Folder,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GROUPS",
            help="Groups of observables, as in magnetization,correlations; or none.",
        ),
    ] = None,
    operator: Operators = None,
    term: Terms = None,
    order: Orders = None,
    function: Functions = None,
    derivative: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Measure the slope of the energy in this key."),
    ] = None,
    susceptibility: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Measure the fidelity susceptibility in this key."),
    ] = None,
    region: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SITES",
            help="Sites for the Rényi entropy: 0-3,8. Repeats add to the one region.",
        ),
    ] = None,
    fidelity_with: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Measure the fidelity with this run.")
    ] = None,
    lanczos: Annotated[bool, typer.Option("--lanczos", help="Take one Lanczos step.")] = False,
    lanczos2: Annotated[bool, typer.Option("--lanczos2", help="Take two Lanczos steps.")] = False,
    samples: Annotated[int, typer.Option(metavar="N", help="The fewest samples to take.")] = 16_384,
    precision: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]ERROR", help="Sample until the errors are this small."),
    ] = None,
    max_samples: Annotated[
        int | None, typer.Option(metavar="N", help="Stop short of --precision after this many.")
    ] = None,
    exact: Annotated[bool, typer.Option(help="Add the exact values of a small system.")] = True,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the samples.")] = 0,
) -> None:
    """Measure a run, or each finished run of a sweep, into observables.json."""
    with _command("opening the run"):
        from vmc.cli.measure import measure_folder, parsed_options
        from vmc.support.compile_cache import keep_compiled_programs
        from vmc.support.devices import keep_to_allowed_cores

        keep_compiled_programs()
        keep_to_allowed_cores()
        named = {"operator": operator, "term": term, "order": order, "function": function}
        options = parsed_options(only, named, region, precision or [])
        options |= {"derivatives": derivative or [], "susceptibilities": susceptibility or []}
        options["fidelity_with"] = _at_most_one("--fidelity-with", fidelity_with)
        options |= {"lanczos": 2 if lanczos2 else lanczos, "exact": exact}
        measure_folder(folder, samples=samples, max_samples=max_samples, seed=seed, **options)


@app.command()
def gfmc(
    folder: Folder,
    precision: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]ERROR", help="A relative error to reach; by default the energy's, 5e-5."
        ),
    ] = None,
    operator: Operators = None,
    term: Terms = None,
    order: Orders = None,
    function: Functions = None,
    guide: Annotated[
        str, typer.Option(metavar="NAME", help="state, jastrow, or auto for the faster.")
    ] = "auto",
    walkers: Annotated[
        int | None, typer.Option(metavar="N", help="By default as many as their bias needs.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the walk.")] = 0,
    save_every: SaveEvery = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Project a run, or each run of a sweep, towards the ground state, into gfmc.json."""
    with _command("opening the run"), catching_signals() as stop:
        from vmc.cli.measure import parsed_options
        from vmc.support.processes import is_leader
        from vmc.sweeps.each_run import project_each

        named = {"operator": operator, "term": term, "order": order, "function": function}
        errors = [text if "=" in text else f"energy={text}" for text in precision or []]
        options = parsed_options(None, named, None, errors)
        with _joined(coordinator, processes, process_id):
            watching = _watching(stop, save_every, None)
            found = project_each(
                folder, watching, guide=guide, walkers=walkers, seed=seed, **options
            )
        for path, result in (found if isinstance(found, dict) else {folder: found}).items():
            if is_leader():
                print("", *result.lines(), f"saved in {path / 'gfmc.json'}", sep="\n")


@app.command()
def spectrum(
    folder: Folder,
    operator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]TEXT",
            help='Sz, transverse, S, n or A; or your own sum, as in "edge=Sz(0) + Sz(9)".',
        ),
    ] = None,
    term: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=KEYS", help="A term: \"dimer={operators='S.S', shell=1}\"."),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="momentum, or site, which an open lattice gets."),
    ] = None,
    effort: Annotated[
        str, typer.Option(metavar="E", help="quick, high, or a multiple of normal.")
    ] = "normal",
    broadening: Annotated[
        float | None, typer.Option(metavar="WIDTH", help="Of each pole in spectrum.csv.")
    ] = None,
    exact: Annotated[bool, typer.Option(help="Use the exact state of a small cluster.")] = True,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the samples.")] = 0,
) -> None:
    """Find the excitation spectrum of a run, or of each run of a sweep, into poles.csv."""
    with _command("opening the run"):
        from vmc.cli.spectrum import print_spectra
        from vmc.support.compile_cache import keep_compiled_programs
        from vmc.support.devices import keep_to_allowed_cores

        keep_compiled_programs()
        keep_to_allowed_cores()
        options = {"by": by, "effort": effort, "broadening": broadening, "exact": exact}
        print_spectra(folder, operator or [], term or [], seed=seed, **options)


@app.command()
def extrapolate(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs or sweeps.")],
) -> None:
    """Estimate the energy at zero variance from several runs of one Hamiltonian."""
    with _command("opening the runs"):
        from vmc.runs import analysis
        from vmc.sweeps.records import runs_in

        print(analysis.extrapolate([run for folder in folders for run in runs_in(folder)]))


@app.command()
def finite_size(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep over sizes.")],
    of: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="energy (the default), gap, or a measured number."),
    ] = None,
    power: Annotated[
        list[float] | None, typer.Option(metavar="P", help="Fit a term 1/L^P; repeat for more.")
    ] = None,
) -> None:
    """Extrapolate a sweep to infinite size, and draw the fit into DIR/figures."""
    with _command("reading the runs"):
        from vmc.sweeps.finite_size import finite_size as fitted

        each = [fitted(folder, name, power or None) for name in dict.fromkeys(of or ["energy"])]
        print(*(fit for fits in each for fit in fits), sep="\n")
        for module in ("matplotlib", "jinja2"):
            need_extra(module, "report", "The figure")
        from vmc.reports.page import write_size_plot

        for fits in each:
            print(f"saved in {write_size_plot(folder, fits)}")


@app.command()
def phase_diagram(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep.")],
    of: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A measured number, correlation_ratio, levels, gap or sectors."
        ),
    ] = None,
    along: Annotated[
        str | None, typer.Option(metavar="KEY", help="By default the coupling with most values.")
    ] = None,
    order: Annotated[
        str | None, typer.Option(metavar="NAME", help="A squared order parameter, for 2β/ν.")
    ] = None,
    power: Annotated[
        float | None, typer.Option(metavar="P", help="Take the crossings to drift as 1/L^P.")
    ] = None,
) -> None:
    """Find a sweep's transitions, exponents and m(h), into phase_diagram.json and DIR/figures."""
    with _command("reading the runs"):
        from vmc.cli.phase_diagram import print_phase_diagram
        from vmc.phases.diagram import phase_diagram as found_in

        diagram = found_in(folder, of or None, along=along, order=order, power=power)
        print_phase_diagram(folder, diagram)


@app.command()
def check(
    config: ConfigPath,
    overrides: Overrides = None,
    draw: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Draw the lattice, as PNG, PDF or SVG."),
    ] = None,
    lists_all: Annotated[bool, typer.Option("--all", help="List every term.")] = False,
) -> None:
    """Show a config's terms, symmetries and plan, with its time and memory. Nothing is trained."""
    with _command("planning the run"):
        from vmc.cli.check import print_check
        from vmc.config.file import read_config
        from vmc.sweeps.plan import read_sweep

        tables = read_config(config, overrides or [])
        if "sweep" in map(str.casefold, tables):
            plan = read_sweep(tables)
            points = [plan.corner(0)] if plan.search else list(plan.grid().values())
            count = plan.search.trials if plan.search else len(points)
            print(f"a sweep of {count:,} runs, of which this is {points[0]}")
            tables = plan.config(points[0])
        print_check(tables, config.parent, _at_most_one("--draw", draw), lists_all)


@app.command()
def report(folder: Folder) -> None:
    """Write report.html and its figures, for a run or a sweep, finished or not."""
    with _command("drawing the figures"):
        for module in ("matplotlib", "jinja2"):
            need_extra(module, "report", "A report")
        from vmc.reports.page import write_report

        print(f"saved in {write_report(folder)}")


@app.command()
def exact(
    config: ConfigPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    overrides: Overrides = None,
    levels: Annotated[
        int, typer.Option(metavar="K", min=1, max=MOST_LEVELS, help="Give the lowest K energies.")
    ] = 1,
) -> None:
    """Find the ground-state energy, or that of an [excited] level, by diagonalisation."""
    with _command("building the Hamiltonian", "stderr"):
        from vmc.cli.exact import print_exact

        print_exact(_one_run(config, overrides), config.parent, as_json, levels)


@app.command()
def trust(
    name: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="As the run names it.")],
    modules: Annotated[
        Path | None, typer.Option("--in", metavar="DIR", help="The folder that holds the module.")
    ] = None,
) -> None:
    """Let runs that are opened from this folder, or from one inside it, use someone's code."""
    with _command("looking for the module"):
        from vmc.config.trust import trust as allowed

        print(f"runs that are opened from here may use {name}, of {allowed(name, modules)}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config, from which an editor completes and checks its keys."""
    with _command("reading the keys", "stderr"):
        from vmc.manual.schema import config_schema

        print(json.dumps(config_schema(), indent=1))
