"""What a sweep's processes do. JAX is imported only in them, once they have their devices."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from vmc.config_file import Table, set_key
from vmc.errors import InputError, RunError, Stopped
from vmc.folder import RunFolder
from vmc.sweeps.records import PRUNED, mark_failed, standing


class Assignment(NamedTuple):
    """neighbours: runs to start from, the nearest first. modules: holds the user's own code."""

    path: Path
    config: Table
    modules: Path
    neighbours: list[Path]


Task = list[Assignment]


class Backend(Protocol):
    """Takes tasks, each a list of runs to do in turn, `slots` of them at a time."""

    slots: int

    def submit(self, tasks: list[Task]) -> None: ...

    def busy(self) -> set[str]:
        """The names of the runs that are queued or under way, after a short wait."""

    def close(self) -> None: ...


def carry_out(assignment: Assignment, should_stop: Callable[[], bool]) -> None:
    """Any failure is written into the run's folder. A request to stop raises `Stopped`."""
    from vmc.compile_cache import keep_compiled_programs
    from vmc.run import run_in_folder

    path, config, modules, neighbours = assignment
    keep_compiled_programs()

    def stops() -> bool:
        return should_stop() or (path / PRUNED).exists()

    try:
        if start := _start_from(RunFolder(path), neighbours):
            set_key(config, "ansatz.start_from", start)
        run_in_folder(config, modules, path, stops, verbose=False)
    except Stopped:
        if should_stop():
            raise
    except (InputError, RunError) as error:
        mark_failed(path, str(error))
    except Exception as error:  # The user's own model may raise anything.
        traceback.print_exc()
        mark_failed(path, repr(error))


def _start_from(folder: RunFolder, neighbours: list[Path]) -> str | None:
    """A run that has begun keeps its origin, even if it has a nearer neighbour by now."""
    if folder.holds_run:
        return folder.config()["ansatz"].get("start_from")
    return next((str(path) for path in neighbours if standing(path).state == "finished"), None)


def survey(configs: list[Table], modules: Path, begun: Path | None, on_cpu: bool) -> int:
    """Refuse the sweep if none of these configs is valid, and count the GPUs.

    begun: one of its runs, to see that the user's own code has not been edited since.
    """
    import jax

    from vmc.config import build_job
    from vmc.devices import full_precision
    from vmc.stored import own_code_warnings

    if on_cpu:
        jax.config.update("jax_platforms", "cpu")
    if begun and (info := RunFolder(begun).info())["fingerprint"]:
        config = RunFolder(begun).config()
        config["ansatz"].pop("start_from", None)
        with full_precision():
            own_code_warnings(build_job(config, modules)[0], info, begun)
    errors = []
    for config in configs:
        try:
            with full_precision():
                build_job(config, modules)
            break
        except InputError as error:
            errors.append(error)
    if errors and len(errors) == len(configs):
        raise errors[0]
    return jax.device_count() if jax.default_backend() == "gpu" else 0
