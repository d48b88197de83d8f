"""Measuring a run into its observables.json, by command or as a sweep's [sweep.measure] asks."""

import json
from pathlib import Path

from vmc.config.derived_operators import own_observables, slopes_in
from vmc.config.observables import OBSERVABLE_KEYS, read_own_observables
from vmc.engine.trained import Trained
from vmc.evolution.request import Measuring
from vmc.observables.estimates import Observables, as_json
from vmc.observables.probes import chosen_groups
from vmc.operators.on_lattice import with_sites
from vmc.operators.protocol import AnyHamiltonian
from vmc.runs.analysis import measure
from vmc.storage.folder import OBSERVABLES, RunFolder, write_atomically
from vmc.support.tables import Table, arguments_for, section, take, without_none


def measure_into(
    path: Path, trained: Trained, options: Table, request: Table | None = None
) -> tuple[Observables, list[str]]:
    """It returns lines on what is kept of earlier measurements too.

    request: the table that the options come from. It is stored, so that it is met only once.
    """
    earlier, step, lines = RunFolder(path).observables(), int(trained.state.step), []
    observables = measure(trained, **options)
    if earlier and earlier["step"] != step:
        kept = path / f"observables_step_{earlier['step']}.json"
        write_atomically(kept, (path / OBSERVABLES).read_bytes())
        lines.append(f"what was measured at step {earlier['step']} is kept in {kept}")
    content = as_json(observables, step, earlier) | without_none({"request": request})
    write_atomically(path / OBSERVABLES, (json.dumps(content, allow_nan=False) + "\n").encode())
    if older := [k for k, entry in content["observables"].items() if "averaged" not in entry]:
        lines.append(f"kept as the state's own, with no mean over symmetries: {', '.join(older)}")
    return observables, lines


def requested_options(request: Table, hamiltonian: AnyHamiltonian) -> Table:
    """The arguments of `vmc.measure` that [sweep.measure] holds, checked before any training."""
    with section({"sweep.measure": request}, "sweep.measure") as table:
        keys = {key: take(table, key) for key in [*OBSERVABLE_KEYS, "susceptibilities"]}
        counts = Measuring(**arguments_for(Measuring, table, others=keys))
        own = read_own_observables(keys, hamiltonian)
        own_observables(hamiltonian, **own)
        slopes_in(hamiltonian, keys["susceptibilities"] or [])
        if keys["groups"]:
            chosen_groups(with_sites(hamiltonian), keys["groups"])
    return without_none(keys | own | vars(counts))
