"""Opening a folder of format 1, whose config may be refused today, or may mean another H.

The run keeps the Hamiltonian that it was trained for. Its files change only if it goes on.
A sweep's own process reads this module, so whatever needs JAX is imported where it is used.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vmc.config.file import EVOLUTION, RUN_TABLES, set_key
from vmc.storage.folder import RunFolder, stored_survey
from vmc.support.errors import DamagedFile, InputError
from vmc.support.tables import Table, flattened, spelling_in, take, with_known_keys
from vmc.symmetry.sector_survey import SectorSurvey

if TYPE_CHECKING:
    from vmc.evolution.plan import EvolutionPlan
    from vmc.training.plan import RunPlan


class Migrated(NamedTuple):
    config: Table
    warnings: list[str]


def lacks_later_keys(info: Table) -> bool:
    """Whether the run's config may lack keys that came later. Their defaults give its model."""
    return info["format"] == 1


def _former_meanings(config: Table) -> Table:
    """The dotted keys with which a config of format 1 means today what it meant then.

    A pair that was joined twice counted once, a bond to a site's own image never, and sites that
    the user listed took no phase from a twist.
    """
    given, keys = flattened(config), Table()
    if "lattice.extent" in given and given.get("lattice.double_bonds") in (None, True):
        keys["lattice.double_bonds"] = "nearest" if given.get("lattice.double_bonds") else False
    if "lattice.twist" in given and "lattice.own_phases" not in given:
        keys["lattice.own_phases"] = True
    return keys


def newly_spelled_out(runs: Iterable[Path], old: Table, new: Table) -> list[str]:
    """The keys of a sweep's new config that only say what its runs' lattice has always meant."""
    given = flattened(new)
    for path in runs:
        with contextlib.suppress(DamagedFile):
            if RunFolder(path).info()["format"] == 1:
                return [key for key, x in _former_meanings(old).items() if given.get(key) == x]
    return []


def migrated(config: Table, info: Table, path: Path, modules: Path) -> Migrated:
    """A config for the folder with this run.json, changed as little as keeps the H that it had."""
    if info["format"] != 1 or ":" in str(flattened(config).get("hamiltonian.model")):
        return Migrated(config, [])
    config, keys = with_known_keys(config, [*RUN_TABLES, EVOLUTION]), _former_meanings(config)
    today, former, sound = _meaning(config, modules), None, config
    with contextlib.suppress(InputError):  # Any fault of the config is reported where it is read.
        if today is None:
            sound = _without_idle_entries(config, modules)
        former = _meaning(_with(sound, keys), modules)
    if former is None or former == today:
        return Migrated(config, [])
    for key in list(keys):
        fewer = {name: value for name, value in keys.items() if name != key}
        if _meaning(_with(sound, fewer), modules) == former:
            keys = fewer
    if today is None:
        return Migrated(_with(sound, keys), [])
    warning = (
        f"{path} keeps the Hamiltonian of the release that began it, which left out bonds across a "
        "short periodic axis, or the twist on listed sites. Run its config in a new folder to get "
        "those too."
    )
    return Migrated(_with(sound, keys), [warning])


def _with(config: Table, keys: Table) -> Table:
    config = copy.deepcopy(config)
    for key, value in keys.items():
        set_key(config, key, value)
    return config


def _meaning(config: Table, modules: Path) -> Any:
    """Something that is equal for equal Hamiltonians, or None if the config is refused."""
    from vmc.config.evolution.couplings import read_schedule
    from vmc.config.hamiltonian import build_hamiltonian
    from vmc.operators.on_lattice import on_lattice

    try:
        if EVOLUTION in config:
            end = flattened(config).get("evolution.time", 1.0)
            hamiltonian: Any = read_schedule(config, modules, end).schedule.hamiltonian
        else:
            hamiltonian = build_hamiltonian(config, modules).hamiltonian
    except InputError:
        return None
    if not on_lattice(hamiltonian):
        return [flattened(config).get("lattice.double_bonds") is True]
    coefficients = hamiltonian.expansion.coefficients.items()
    terms = {product: (round(x.real, 10), round(x.imag, 10)) for product, x in coefficients}
    return terms, hamiltonian.constraint_set.forms


def _without_idle_entries(config: Table, modules: Path) -> Table:
    """Format 1 let pass a term on no pair, a dilution of no site, and moves that move nothing."""
    from vmc.config.hamiltonian import build_lattice
    from vmc.config.terms import PLACE_KEYS
    from vmc.models.terms import places

    lattice, _ = build_lattice(_with(config, _former_meanings(config)))

    def keeps_no_pair(entry: Table) -> bool:
        where = {key: value for key, value in flattened(entry).items() if key in PLACE_KEYS}
        try:
            return where.get("sites") == "pairs" and not len(places(lattice, **where).sites)
        except InputError:
            return True

    config = copy.deepcopy(config)
    table = config.get("hamiltonian", {})
    for name in ("terms", "constraints", "moves"):
        for entry in table.get(spelling_in(table, name), []):
            if keeps_no_pair(entry):
                for key in PLACE_KEYS:
                    take(entry, key)
                # It may be the only one to use a parameter.
                coupling = take(entry, "coupling", 1)
                entry |= {"sites": [[0, 1]], "coupling": f"0 * ({coupling})"}
                if name != "terms":
                    entry.clear()
        if (key := spelling_in(table, name)) in table:
            table[key] = list(filter(None, table[key]))
    if not round(flattened(table).get("disorder.dilution", 1) * lattice.n_sites):
        set_key(table, "disorder.dilution", 0.0)
    if _meaning(_with(config, _former_meanings(config)), modules) is None:
        take(table, "moves")
    return config


def missing_survey(plan: "RunPlan", info: Table, config: Table) -> SectorSurvey | None:
    """For a run whose total_sz was left out, from a release that did not look at other sectors."""
    from vmc.operators.on_lattice import on_lattice
    from vmc.training.number_sectors import lowest_sector

    hamiltonian = on_lattice(plan.hamiltonian)
    if "sz_survey" in info or "hamiltonian.total_sz" in flattened(config) or plan.lower:
        return None
    if not (hamiltonian and hamiltonian.has_sz_sectors and plan.sector is not None):
        return None
    survey = lowest_sector(hamiltonian.replaced(total_sz=None), plan.named_symmetry)
    return dataclasses.replace(survey, narrowed=False)


def how_sector_was_left(info: Table) -> str | None:
    """What the user gave for a number that the run has chosen. The first release kept no record."""
    if survey := stored_survey(info):
        return survey.asked
    return None if "sz_survey" in info else "default"


def own_code_warnings(plan: "RunPlan | EvolutionPlan", info: Table, path: Path) -> list[str]:
    """Those of any edit to the user's code. Format 1 has a digest of all its bits."""
    from ansatz.numerics.tracing import fingerprint
    from samplers.support.hardware import H100, Hardware, shaped_for
    from vmc.runs.fingerprints import OwnCode, network_log, versions

    code, is_comparable = OwnCode.of(plan), info["versions"] == versions()
    if not info["fingerprint"]:
        return []
    if info.get("constants") is not None:
        is_same = code.portable().matches(info["fingerprint"], info["constants"])
        return [] if is_same else code.edit_warnings(is_comparable, path)
    psi, of_potential = code.psi, code.hamiltonian.fingerprint
    digests = {(psi.model.fingerprint if psi else "") + of_potential}
    # A fingerprint is taken of two configurations, so no more threads than that ever showed in one.
    cpus = [Hardware(is_cpu=True, memory=2**34, cores=cores) for cores in (2, 1, 0)]
    for device in [*cpus, H100]:
        if psi and info["fingerprint"] not in digests:
            with shaped_for(device):
                digests.add(fingerprint(network_log, psi, code.rows(psi)) + of_potential)
    if info["fingerprint"] in digests:
        return []
    # Such a digest differs between machines, or between releases.
    has_built_in_factors = psi is not None and any(x.is_built_in for x in psi.model.networks)
    is_portable = not (len(digests) > 1 or code.portable().constants or has_built_in_factors)
    return code.edit_warnings(is_comparable and is_portable, path)
