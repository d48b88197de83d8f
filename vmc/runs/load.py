"""Opening a run from its folder alone."""

import importlib.metadata
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from vmc.config.request import build_job
from vmc.engine.result import Result
from vmc.engine.trained import Trained
from vmc.storage.checkpoint import Checkpoint, latest, lost_end
from vmc.storage.folder import INFO, RunFolder, stored_survey
from vmc.support.devices import full_precision
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import Table
from vmc.training.plan import Job
from vmc.training.state import resume, stored_sector


class Loaded(NamedTuple):
    model: Any
    params: PyTree


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("psigrad", "jax", "flax", "optax")}


def load(folder: str | os.PathLike[str]) -> Loaded:
    """A run's model, with its sign rule and projection, and its newest parameters.

    `model.apply(params, configs)` is log ψ. If the run's config names your own module, that is
    imported.
    """
    with full_precision():
        job, checkpoint = reopen(Path(folder))
        for note in job.notes:
            warnings.warn(note, ModelWarning, stacklevel=2)
        leg = job.leg(checkpoint.record["stage"], stored_sector(job, checkpoint))
        return Loaded(job.as_given(leg.model), jax.tree.map(jnp.asarray, job.params))


def trained_in(path: Path) -> Trained:
    job, checkpoint = reopen(path)
    if lost := lost_end(RunFolder(path), checkpoint):
        raise InputError(lost)
    progress, summary = resume(job, checkpoint), RunFolder(path).result()
    result = Result(**summary) if summary else None
    return Trained(
        progress.leg,
        progress.state,
        progress.sector,
        result,
        str(path),
        (*job.notes,),
        bool(job.lower),
    )


def reopen(path: Path) -> tuple[Job, Checkpoint]:
    """The job's notes say if the checkpoint is not that of the finished run."""
    folder = RunFolder(path).required()
    info, (checkpoint, notes) = folder.info(), latest(folder)
    job, _ = build_job(folder.config(), Path(info["modules"] or path), checkpoint)
    job.notes = [*notes, *own_code_warnings(job, info, path)]
    job.sz_survey = stored_survey(info)
    if folder.sound_result() is None:
        job.notes.append(f"{path} is not finished: this is its state at step {checkpoint.step}.")
    return job, checkpoint


def own_code_warnings(job: Job, info: Table, path: Path) -> list[str]:
    """Refuse an edited model or potential. Other libraries trace the same code differently."""
    if job.fingerprint == info["fingerprint"] or not info["fingerprint"]:
        return []
    if info["versions"] != versions():
        return [
            f"{path} was started with other versions of the libraries, so there is no telling "
            "whether your own model or potential has been edited since. Make sure that it has not."
        ]
    raise InputError(
        f"Your own model or potential computes something else than when {path} was started. "
        f"Restore it, or start another run. If the edit changes no value, set the fingerprint "
        f'in {INFO} to "".'
    )
