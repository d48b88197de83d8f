"""Models and potentials that a config names as `module:name`."""

import dataclasses
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from vmc.config import trust
from vmc.config.passed import held_by, is_passed
from vmc.families.catalogue import RUN_KEYS
from vmc.families.own import OwnFamily
from vmc.storage.stored_names import StoredName
from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for, take, without_none


def import_named(key: str, name: str, folder: Path) -> Any:
    """The class or function that `name` gives as `module:name`. folder: of the user's config."""
    if is_passed(name):
        return held_by(name)
    if not isinstance(name, StoredName):
        return _imported(key, name, str(folder.resolve()))
    if not trust.CODE_NAME.fullmatch(name):
        raise trust.refusal(key, name)
    if (remembered := trust.remembered_folder(name)) is not None:
        return _imported(key, name, remembered)
    beside = "" if trust.is_in_output(folder) else str(folder.resolve())
    if trust.is_in_own_config(name, folder):
        return _imported(key, name, beside)
    # The user has not named it, so it may only be a network, and one that they have already.
    module_name, _, member = name.partition(":")
    found = getattr(sys.modules.get(module_name), "__dict__", {}).get(member)
    if module_name not in sys.modules and trust.is_own_class(name, folder):
        found = _imported(key, name, beside)
    if not _is_network(found):
        raise trust.refusal(key, name)
    return found


def _is_network(member: Any) -> bool:
    from flax import linen, nnx  # Slow to import.

    return inspect.isclass(member) and issubclass(member, linen.Module | nnx.Module)


def _imported(key: str, name: str, folder: str) -> Any:
    """From this folder, the working directory or Python's path, before any run's folder."""
    module_name, _, member = name.partition(":")
    path = trust.search_path([Path(folder)] if folder else [])
    if folder and not trust.source_of(name, path) and trust.source_of(name, [folder]):
        path.append(folder)  # It is a run's, and the user has named it.
    hidden = [entry for entry in sys.path if entry not in path]
    sys.path[:] = path
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"{key} = {name!r}: importing {module_name} failed with {error!r}. The module is "
            "looked for beside the config, in the working directory and on PYTHONPATH."
        ) from error
    finally:
        sys.path += hidden
    known = [known for known, value in vars(module).items() if callable(value) and known[0] != "_"]
    return getattr(module, pick(f"{key} = {name!r}: the name", member, known))


def with_own_models(table: Table, folder: Path, seed: int) -> Table | OwnFamily:
    """The keys of [ansatz], with a model in place of each that names a class of the user's."""
    table, factory = dict(table), _named_class(table, folder)
    is_made = factory is None or is_passed(take(dict(table), "kind"))
    own_names = [] if is_made else inspect.signature(_constructor(factory)).parameters
    factors = None if "factors" in map(str.casefold, own_names) else take(table, "factors")

    def read(factor: Any) -> Any:
        keys = {"kind": factor} if isinstance(factor, str) else factor
        return with_own_models(keys, folder, seed) if isinstance(keys, dict) else factor

    factors = list(map(read, factors)) if type(factors) is list else factors
    if factory is None:
        return table | without_none({"factors": factors})
    return dataclasses.replace(_built(factory, table, seed), factors=factors or None)


def _named_class(table: Table, folder: Path) -> Any:
    kind = take(dict(table), "kind")
    return import_named("kind", kind, folder) if isinstance(kind, str) and ":" in kind else None


def _constructor(factory: Any) -> Any:
    # The signature of an NNX class is that of its metaclass, which takes anything.
    return factory.__init__ if inspect.isclass(factory) else factory


def _built(factory: Any, table: Table, seed: int) -> OwnFamily:
    """Call a class with the table's keys."""
    from flax import nnx  # Slow to import.

    if is_passed(kind := take(table, "kind")):
        return OwnFamily(source=factory, named={"kind": kind})
    constructor = _constructor(factory)
    supplied, others = ["self", "parent", "name", "rngs"], ["kind", "factors", *RUN_KEYS]
    arguments = arguments_for(constructor, table, supplied, others)
    needs_rngs = "rngs" in inspect.signature(constructor).parameters
    try:
        model = factory(**arguments, **({"rngs": nnx.Rngs(seed)} if needs_rngs else {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"kind = {kind!r} refused the arguments {arguments}: {error}") from error
    return OwnFamily(source=model, named={"kind": kind, **arguments})
