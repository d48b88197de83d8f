"""The `vmc` command. JAX is imported only once a command needs it, so that help is instant."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from vmc.errors import InputError, RunError

app = typer.Typer(
    help="Variational Monte Carlo for quantum lattice models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in optimizer.steps=50."),
]


@contextlib.contextmanager
def _exit_codes() -> Iterator[None]:
    # A batch log in an ASCII or Windows code page must not end a run over a "±".
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        yield
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@app.command()
def run(
    config: ConfigPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for this run.")],
    overrides: Overrides = None,
) -> None:
    """Find the ground state variationally."""
    from vmc.config import build_job
    from vmc.config_file import read_config
    from vmc.devices import full_precision
    from vmc.display import progress_display
    from vmc.folder import RunFolder
    from vmc.progress import begin
    from vmc.training import conclude, train

    with _exit_codes(), full_precision():
        job, filled = build_job(read_config(config, overrides or []), config.parent)
        folder = RunFolder(out, filled, job.fingerprint)
        if result := folder.finished_result():
            print(f"{out} already holds this run, finished.\n{result}")
            return
        progress = begin(job)
        folder.claim()
        with progress_display(job, progress, enabled=True) as show:
            progress = train(job, progress, [lambda _, rows: folder.append_log(rows), show])
        folder.save_checkpoint(progress.state)
        result = conclude(job, progress)
        folder.save_result(result)
        print(f"\n{result}\nsaved in {out}")


@app.command()
def exact(
    config: ConfigPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    overrides: Overrides = None,
) -> None:
    """Find the ground-state energy by exact diagonalisation, or a closed form."""
    from vmc.config import build_hamiltonian, build_symmetry
    from vmc.config_file import read_config
    from vmc.exact import exact_energy
    from vmc.hamiltonian import sector_warnings

    with _exit_codes():
        tables = read_config(config, overrides or [])
        setup, symmetry = build_hamiltonian(tables, config.parent), build_symmetry(tables).named
        energy, space = exact_energy(setup.hamiltonian, symmetry), setup.hamiltonian.space
        for warning in [*setup.warnings, *sector_warnings(setup.hamiltonian, energy)]:
            print(f"warning: {warning}", file=sys.stderr)
        if as_json:
            print(json.dumps({"energy": energy, "n_sites": space.n_sites}))
        else:
            print(f"{space}: {space.dimension_text} states")
            if symmetry.asked:
                print(f"sector    {symmetry}")
            print(f"energy    {energy:.12g}\nper site  {energy / space.n_sites:.12g}")
