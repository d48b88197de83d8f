"""The one runner. It takes any `Driver` to its end, in memory or in a folder."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import tomli_w

from vmc.config.trust import remember_names
from vmc.engine.blocks import LogRow
from vmc.engine.driver import Driver, Listener, Logged, drive
from vmc.runs.checkpoint_writer import CheckpointWriter
from vmc.runs.display import step_display, tensorboard_log
from vmc.runs.fingerprints import versions
from vmc.storage.checkpoint import Checkpoint, encode, newest_sound
from vmc.storage.folder import RunFolder
from vmc.support.devices import full_precision
from vmc.support.errors import InputError, Stopped
from vmc.support.locks import locked
from vmc.support.processes import by_leader, is_leader, largest
from vmc.support.signals import OUTER_STOP, stopping_like_python
from vmc.support.tables import Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Watching:
    """Who follows a run, and who may stop it.

    should_stop: in a folder, whether a signal has come. By default the runner catches them.
    is_pruned: stops it in the same way, but never once it has taken its last step.
    """

    verbose: bool = True
    tensorboard: str | os.PathLike[str] | None = None
    listeners: Sequence[Listener] = ()
    should_stop: Callable[[], bool] | None = None
    is_pruned: Callable[[], bool] = lambda: False
    save_every: float | None = None

    @property
    def sees_every_step(self) -> bool:
        return bool(self.listeners) or self.tensorboard is not None


class Stored(NamedTuple):
    """What a folder holds. info: its run.json. damage: warnings of newer, unsound checkpoints."""

    folder: RunFolder
    info: Table
    checkpoint: Checkpoint | None
    damage: list[str]


class Opened(NamedTuple):
    """A driver that is ready to run, with the plan and the keys of run.json that are to be stored.

    config: the plan. A folder that holds another is refused, unless `is_compared` says that the
        caller has looked at the difference, and allows it.
    state: to go on from, if that is not just the checkpoint's. result: if nothing is left to do.
    """

    driver: Driver
    config: Table
    info: Mapping[str, Any] = {}
    state: Any = None
    result: Any = None
    is_compared: bool = False


def run_in_memory(driver: Driver, watching: Watching) -> Any:
    state = _watched(driver, driver.init(), watching)
    return driver.result(driver.reviewed(state, lambda: None), lambda: None, [])


def run_in_folder(
    out: Path,
    config: Table,
    modules: Path,
    open_run: Callable[[Stored | None], Opened],
    watching: Watching,
) -> Any:
    """Start a run, or do what is missing of the one that the folder holds, and give its result.

    config, modules: what the user has asked for, and the folder of their own code.
    open_run: makes the driver, for a new run if it gets None.
    """
    folder, verbose = RunFolder(out), watching.verbose and is_leader()
    with full_precision(), contextlib.ExitStack() as held:
        should_stop = watching.should_stop or _catching_signals(held)
        held.callback(OUTER_STOP.reset, OUTER_STOP.set(should_stop))  # For a run within this one.

        def lock() -> None:
            by_leader(lambda: held.enter_context(locked(out)))

        _check_same_request(config, out)
        remember_names(config, modules)
        if by_leader(lambda: folder.holds_run):
            lock()
            stored = Stored(folder, by_leader(folder.info), *_newest_checkpoint(folder))
            driver, plan, keys, state, result, is_compared = open_run(stored)
            if not is_compared and tomli_w.dumps(plan) != stored.info["config"]:
                raise InputError(f"{out} holds another {driver.name}. Use a new folder.")
            if result is not None:
                if verbose:
                    print(f"{out} already holds this {driver.name}, finished.")
                return result
            if state is None:
                state = driver.restored(stored.checkpoint) if stored.checkpoint else driver.init()
            info = {**stored.info, **keys}
            info["resumed_from"].append(len(state.history))
            by_leader(lambda: folder.save(plan, info))
            if verbose:
                print(f"resuming from {driver.position(state)}")
        else:
            # Bad input must leave no folder behind, so the first state comes before the lock.
            driver, plan, keys, *_ = open_run(None)
            state = driver.init()
            info = {"versions": versions(), "fingerprint": "", "modules": "", **keys}
            info["resumed_from"] = []
            lock()
            by_leader(lambda: folder.create(plan, info))

        writer = CheckpointWriter(folder, driver, state, should_stop, watching.save_every)
        writer.stop_if_asked()

        def prune(before: Logged, state: Logged, rows: list[LogRow]) -> None:
            if len(state.history) < driver.end and watching.is_pruned():
                writer.save(state)
                raise Stopped("The trial was pruned.")

        state = _watched(driver, state, watching, writer.record, prune)
        writer.save(state)
        if (reviewed := driver.reviewed(state, writer.stop_if_asked)) is not state:
            writer.save(reviewed)
        result = driver.result(reviewed, writer.stop_if_asked, info["resumed_from"])
        by_leader(lambda: driver.write_result(folder, result))
        return result


def _catching_signals(held: contextlib.ExitStack) -> Callable[[], bool]:
    stop = held.enter_context(stopping_like_python())
    return OUTER_STOP.get() or (lambda: bool(stop.number))


def _watched(driver: Driver, state: Any, watching: Watching, *savers: Listener) -> Any:
    """The last state, with its steps shown and logged as asked."""
    watchers: list[Listener] = []
    with contextlib.ExitStack() as stack:
        if watching.tensorboard is not None and is_leader():
            log = tensorboard_log(watching.tensorboard, len(state.history))
            watchers.append(stack.enter_context(log))
        if watching.verbose and is_leader():
            for line in driver.introduction(state):
                print(line, flush=True)
            watchers.append(stack.enter_context(step_display(driver)))
        return drive(driver, state, [*watchers, *savers, *watching.listeners])


def _check_same_request(config: Table, out: Path) -> None:
    request = f"{out.resolve()}\n{tomli_w.dumps(config)}"
    if largest(request != by_leader(lambda: request)):
        raise InputError(
            "The processes of one run were given different configs or folders. If they are "
            "separate runs under one srun, pass --processes 1 to each."
        )


def _newest_checkpoint(folder: RunFolder) -> tuple[Checkpoint | None, list[str]]:
    """The newest sound one, which the first process reads for all, and warnings of newer ones."""
    if jax.process_count() == 1:
        return newest_sound(folder)

    def as_bytes() -> tuple[bytes | None, list[str]]:
        checkpoint, damage = newest_sound(folder)
        return encode({"": checkpoint.arrays}, checkpoint.record) if checkpoint else None, damage

    data, damage = by_leader(as_bytes)
    return Checkpoint.decode(folder.path, data) if data else None, damage
