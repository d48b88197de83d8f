"""Models and potentials that a config names as `module:name`."""

import importlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for


def import_named(key: str, name: str, folder: Path) -> Any:
    """The class or function that `name` gives as `module:name`."""
    module_name, _, member = name.partition(":")
    sys.path[:0] = [
        path for path in (str(folder.resolve()), str(Path.cwd())) if path not in sys.path
    ]
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"{key} = {name!r}: importing {module_name} failed with {error!r}. The module is "
            "looked for beside the config, in the working directory and on PYTHONPATH."
        ) from error
    known = [known for known, value in vars(module).items() if callable(value) and known[0] != "_"]
    return getattr(module, pick(f"{key} = {name!r}: the name", member, known))


def build_user_model(
    kind: str, table: Table, others: Iterable[str], folder: Path, seed: int
) -> tuple[Any, Table]:
    """Call the named class with the table's keys. Returns the model and all its arguments."""
    from flax import nnx  # Slow to import.

    factory = import_named("kind", kind, folder)
    # The signature of an NNX class is that of its metaclass, which takes anything.
    constructor = factory.__init__ if inspect.isclass(factory) else factory
    arguments = arguments_for(constructor, table, ["self", "parent", "name", "rngs"], others)
    needs_rngs = "rngs" in inspect.signature(constructor).parameters
    try:
        return factory(**arguments, **({"rngs": nnx.Rngs(seed)} if needs_rngs else {})), arguments
    except (TypeError, ValueError) as error:
        raise InputError(f"kind = {kind!r} refused the arguments {arguments}: {error}") from error
