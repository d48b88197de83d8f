"""The request that a config with an [evolution] table makes."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from vmc.config.derived_operators import own_observables
from vmc.config.evolution.couplings import read_schedule
from vmc.config.evolution.start import read_start
from vmc.config.file import EVOLUTION, RUN_TABLES
from vmc.config.observables import OBSERVABLE_KEYS, OWN_KEYS, read_own_observables
from vmc.config.passed import held_by, is_passed
from vmc.config.stages import read_sampler, read_symmetry
from vmc.config.user_models import with_own_models
from vmc.config.writing import settings_table
from vmc.engine.trained import Trained
from vmc.evolution.observing import check_own_names
from vmc.evolution.request import USUAL_ROWS, EvolutionRequest, Integration, Measuring
from vmc.families.catalogue import built
from vmc.observables.jackknife import Probe
from vmc.observables.probes import probes_for
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.checks import Count, Index, validate
from vmc.support.efforts import Effort
from vmc.support.errors import InputError
from vmc.support.tables import (
    Table,
    arguments_for,
    errors_under,
    section,
    take,
    with_known_keys,
    without_none,
)

FolderName = Annotated[str, "the path of a run's folder"]

TRAINING_ONLY = ("lanczos", "gfmc", "optimizer", "stages", "excited", "early_stopping")
# In units of 1 / the energy scale. Rows further apart fold high frequencies onto low ones.
SPECTRAL_SPACING, WIDEST_SPECTRAL_SPACING = 0.5, 1.0


def read_evolution(
    config: Table, modules: Path, open_run: Callable[[Any], Trained]
) -> tuple[EvolutionRequest, Table]:
    """The request, and the config as far as it is known before the plan."""
    config = with_known_keys(config, [*RUN_TABLES, EVOLUTION])
    if EVOLUTION not in config:
        raise InputError('The table [evolution] is missing. Add it, with start = "+x" and a time.')
    notes = [f"{key} is for training, and is left out." for key in TRAINING_ONLY if key in config]
    seed = validate("seed", config.get("seed", 0), Index)
    with section(config, EVOLUTION) as table:
        own = {key: take(table, key) for key in ("start", "operator", "measure")}
        keys = arguments_for(Integration, table, others=own)
        integration = Integration(**keys)
    schedule, tables, warnings = read_schedule(config, modules, integration.time)
    hamiltonian = schedule.hamiltonian
    with errors_under(EVOLUTION):
        if integration.correlation:
            integration = _for_a_spectrum(integration, "every" in keys, hamiltonian, notes)
        start = read_start(own["start"], own["operator"], hamiltonian, open_run)
    with section({"evolution.measure": own["measure"] or {}}, "evolution.measure") as table:
        observables = {key: take(table, key) for key in OBSERVABLE_KEYS}
        other = take(table, "fidelity_with")
        if is_passed(other):
            other = held_by(other)
        elif other is not None:
            other = validate("fidelity_with", other, FolderName)
        taken = [*observables, "fidelity_with"]
        measuring = Measuring(**arguments_for(Measuring, table, others=taken))
        probes = _probes(observables, hamiltonian, seed)
    with section(config, "ansatz") as table:
        model, params, chunk_size, ansatz = _model(table, hamiltonian, modules, seed)
    with section(config, "sampler") as table:
        sampler = read_sampler(table) if table else None

    request = EvolutionRequest(
        schedule=schedule,
        integration=integration,
        start=start,
        probes=probes,
        measuring=measuring,
        fidelity_with=None if other is None else open_run(other),
        model=model,
        params=params,
        symmetry=read_symmetry(config),
        sampler=sampler,
        effort=validate("effort", config.get("effort", "normal"), Effort),
        chunk_size=chunk_size,
        seed=seed,
        notes=(*warnings, *notes, *(start.notes if start else ())),
    )
    tables = {"seed": seed, "effort": request.effort} | tables | {"ansatz": ansatz}
    tables[EVOLUTION] = without_none({"start": own["start"]} | vars(integration) | own)
    for name, settings in without_none({"sampler": sampler, "symmetry": request.symmetry}).items():
        tables[name] = settings_table(settings)
    return request, tables


def _for_a_spectrum(
    integration: Integration, is_spaced: bool, hamiltonian: LatticeHamiltonian, notes: list[str]
) -> Integration:
    usual = float(f"{SPECTRAL_SPACING / hamiltonian.energy_scale:.1g}")
    if not is_spaced:
        return dataclasses.replace(integration, every=min(usual, integration.time / USUAL_ROWS))
    if integration.spacing * hamiltonian.energy_scale > WIDEST_SPECTRAL_SPACING:
        notes.append(
            f"With every = {integration.every:g}, the spectrum may show high frequencies at low "
            f"ones. Use every = {usual:g}."
        )
    return integration


def _model(
    table: Table, hamiltonian: LatticeHamiltonian, modules: Path, seed: int
) -> tuple[Any, Any, int | None, Table]:
    """The model or its keys, its params, the chunk size, and the keys that no plan fills in."""
    if take(table, "start_from") is not None:
        raise InputError('start_from is for training. Use [evolution] start, and kind = "start".')
    if take(table, "sign_rule", "none") not in ("none", "auto"):
        raise InputError("The start has the signs of an evolution. Remove sign_rule.")
    name = take(table, "params")
    if name is not None and not is_passed(name):
        table["params"], name = name, None  # It is an argument of the user's class.
    chunk_size = validate("chunk_size", take(table, "chunk_size"), Count | None)
    model: Any = with_own_models(table, modules, seed) or None
    keys = Table()
    if model is not None and not isinstance(model, dict):  # Its factors take its dtype.
        model, keys = built(hamiltonian, dataclasses.replace(model, dtype=model.keys.get("dtype")))
    keys |= without_none({"chunk_size": chunk_size, "params": name})
    return model, name and held_by(name), chunk_size, keys


def _probes(
    keys: Table, hamiltonian: LatticeHamiltonian, seed: int
) -> Callable[[Trained], list[Probe]]:
    asked = read_own_observables(keys, hamiltonian)
    check_own_names([name for key in OWN_KEYS for name in asked[key]])

    def probes(state: Trained) -> list[Probe]:
        with errors_under("evolution.measure"):
            own = own_observables(state.stage.hamiltonian, **asked)
            return probes_for(state, keys["groups"] or [], own, keys["region"], False, seed)

    return probes
