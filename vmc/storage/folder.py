"""The files of a run's folder. Nothing here needs JAX."""

import contextlib
import csv
import io
import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import tomli_w
from pydantic import BaseModel, TypeAdapter, ValidationError

from vmc.storage.file_shapes import (
    EvolutionConfig,
    EvolutionSummary,
    FilledConfig,
    Info,
    LoggedStep,
    Measured,
    Projected,
    Summary,
    Versioned,
    reading,
)
from vmc.storage.stored_names import as_stored
from vmc.support.errors import DamagedFile, InputError, RunError
from vmc.support.locks import check_still_held
from vmc.support.tables import Table
from vmc.symmetry.sector_survey import SectorSurvey

FORMAT_VERSION = 2
CONFIG, LOG, CHECKPOINTS, RESULT = "config.toml", "log.jsonl", "checkpoints", "result.json"
INFO, OBSERVABLES, GFMC = "run.json", "observables.json", "gfmc.json"
# In observables.json, before the key that a fidelity susceptibility is taken in.
SUSCEPTIBILITY = "fidelity_susceptibility_"
SWEEP_CONFIG, POINTS = "sweep.toml", "points.toml"
CHECKPOINTS_KEPT = 2
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
RESTORE = "Restore it from a copy, or move the folder that holds it away and run again."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def holds_run(self) -> bool:
        return (self.path / INFO).is_file()

    def required(self) -> "RunFolder":
        if self.holds_run:
            return self
        if (self.path / CHECKPOINTS).exists():
            raise DamagedFile(f"{self.path / INFO} is missing. {RESTORE}")
        raise InputError(
            f"{self.path} is not a run: it has no {INFO}. Name the folder that "
            "vmc run got as --out, or one of a sweep's runs/."
        )

    @property
    def holds_evolution(self) -> bool:
        return self.holds_run and "inputs" in self.info()

    def config(self) -> Table:
        """The config of a ground state's run."""
        if self.holds_evolution:
            raise InputError(
                f"{self.path} holds an evolution, and this needs the folder of a ground state's "
                "run. An evolution's observables go under [evolution.measure], and vmc.evolve "
                "returns its last state."
            )
        return self.any_config()

    def any_config(self) -> Table:
        """From run.json. config.toml is a copy, which may have been edited."""
        with reading(self.path / INFO, RESTORE):
            config = tomllib.loads((info := self.info())["config"])
            (EvolutionConfig if self.holds_evolution else FilledConfig).model_validate(config)
        return as_stored(config, self.path, info["modules"])

    def info(self) -> Table:
        return read_json(self.path / INFO, Info, RESTORE)

    def result(self) -> Table | None:
        """The fields that this release knows, or None if the run has not finished.

        They hold the newest projection of its state, even one that was made after the run.
        """
        if not (self.path / RESULT).exists():
            return None
        cure = "Repeat the command that made it, which measures the energy again."
        shape = EvolutionSummary if self.holds_evolution else Summary
        result = shape.model_validate(read_json(self.path / RESULT, shape, cure)).model_dump()
        if found := self.projection(result["steps"]):
            result |= {f"gfmc_{key}": found[key] for key in ("energy", "error", "kind")}
        return result

    def projection(self, step: int) -> Table | None:
        """gfmc.json, if it is sound, of the state at this step, and its bias is under control."""
        with contextlib.suppress(DamagedFile):
            found = read_json(self.path / GFMC, Projected, "")
            return found if found["step"] == step and found["is_controlled"] else None
        return None

    def sound_result(self) -> Table | None:
        """The result, or None if it is missing or damaged, for callers that can make it again."""
        with contextlib.suppress(DamagedFile):
            return self.result()
        return None

    def observables(self) -> Table | None:
        if not (self.path / OBSERVABLES).exists():
            return None
        return read_json(self.path / OBSERVABLES, Measured, "Move it away, and measure again.")

    def log(self) -> list[Table]:
        """The rows up to the first that is damaged, or still being written."""
        rows, path = list[Table](), self.path / LOG
        with contextlib.suppress(FileNotFoundError, ValidationError):
            for line in path.read_bytes().split(b"\n")[:-1]:
                if LoggedStep.model_validate_json(line).step != len(rows) + 1:
                    break
                rows.append(json.loads(line))
        return rows

    def steps_logged(self) -> int:
        return (self.path / LOG).read_bytes().count(b"\n") if (self.path / LOG).exists() else 0

    def checkpoints(self) -> list[Path]:
        """The files of the checkpoints, the newest first."""
        return sorted((self.path / CHECKPOINTS).glob("step_*.msgpack"), reverse=True)

    def has_lost_its_end(self, result: Table) -> bool:
        """Whether a finished run's last checkpoint is gone or cut short, and an earlier is left."""
        path = self._checkpoint_at(result["steps"])
        try:
            return "sha256" not in msgpack.unpackb(path.read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            return bool({*self.checkpoints()} - {path})

    def _checkpoint_at(self, step: int) -> Path:
        return self.path / CHECKPOINTS / f"step_{step:010d}.msgpack"

    def create(self, config: Table, info: Table) -> None:
        if (self.path / CHECKPOINTS).exists():
            self.required()
        found = [name for name in (CONFIG, LOG, CHECKPOINTS, RESULT) if (self.path / name).exists()]
        if found:
            raise InputError(
                f"--out {self.path} already holds a {found[0]}, which a new run would overwrite. "
                "Nothing was changed. Choose another folder."
            )
        self.save(config, {"format": FORMAT_VERSION, **info})

    def save(self, config: Table, info: Table) -> None:
        """Write the config and run.json, and drop any result, since the run goes on."""
        (self.path / RESULT).unlink(missing_ok=True)
        text = tomli_w.dumps(config)
        write_json(self.path / INFO, info | {"config": text})
        write_atomically(self.path / CONFIG, text.encode())

    def write_log(self, rows: list[Table], append: bool) -> None:
        lines = "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()
        if not append:
            return write_atomically(self.path / LOG, lines)
        with _writing(self.path / LOG), open(self.path / LOG, "ab") as file:
            file.write(lines)

    def save_checkpoint(self, step: int, data: bytes) -> None:
        """Write a checkpoint, and drop the old ones and any later: damaged, or rolled back."""
        path = self._checkpoint_at(step)
        write_atomically(path, data)
        kept = [other for other in self.checkpoints() if other <= path][:CHECKPOINTS_KEPT]
        for stale in {*self.checkpoints(), *path.parent.glob("*.partial")} - {*kept}:
            stale.unlink()


def is_output(folder: Path) -> bool:
    """Whether a run or a sweep has written this folder. A user's own project is none."""

    def has(name: str) -> bool:
        return os.path.exists(folder / name)

    is_run = has(INFO) and (has(CHECKPOINTS) or has(CONFIG))
    return is_run or (has(POINTS) and has(SWEEP_CONFIG))


def stored_survey(info: Table) -> SectorSurvey | None:
    return TypeAdapter(SectorSurvey | None).validate_python(info.get("sz_survey"))


def check_format(version: int, folder: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this psigrad reads up to "
            f"{FORMAT_VERSION}. Upgrade psigrad."
        )


def read_json(path: Path, shape: type[BaseModel], cure: str) -> Any:
    with reading(path, cure):
        data = path.read_bytes()
        with contextlib.suppress(ValidationError):  # A newer format may have any other shape.
            check_format(Versioned.model_validate_json(data).format, path.parent)
        shape.model_validate_json(data)
    return json.loads(data)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_csv(path: Path, lines: list[Any], encoding: str = "utf-8-sig") -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    # Without the byte order mark, Excel does not read the file as UTF-8.
    write_atomically(path, text.getvalue().encode(encoding))


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    is_formula = isinstance(value, str) and any(
        text.startswith(FORMULA_STARTS) for text in (value, value.lstrip())
    )
    return "'" + value if is_formula else value


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    check_still_held(path)
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact. Make room "
            "or grant access, and run the same command again."
        ) from None
