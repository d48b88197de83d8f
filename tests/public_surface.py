"""What a program may rely on: public names with their arguments, flags and config keys."""

import dataclasses
import importlib
import inspect
import re
import tempfile
from pathlib import Path

import tomli_w
import typer
from commands import cli

from vmc.cli.commands import app

MODULES = [
    "vmc",
    "vmc.lattices",
    "vmc.models",
    "ansatz",
    "samplers",
    "samplers.bijectors",
    "samplers.distributions",
]
PACKAGES = ("vmc", "ansatz", "samplers")
SPINS = {"lattice": {"kind": "chain", "extent": 4}, "hamiltonian": {"model": "heisenberg"}}
LINE = SPINS | {"hamiltonian": {"model": "oscillators"}}
UNKNOWN = "zzzzzz"


def arguments(function):
    """[name, kind, default] of each, with None for no default."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        return repr(parameter.default) if plain else "an object"

    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p)] for p in parameters if not p.name.startswith("_")]


def members(cls):
    """The fields and methods that this project gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith(PACKAGES)]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def documented(names, docs):
    return [name for name in names if re.search(rf"[.`]{name}\b", docs)]


def names(docs=None):
    """docs: if given, keep only the members that this text shows."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, entry = getattr(module, name), {}
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            if callable(value) and not is_error:
                entry["arguments"] = arguments(value)
            if inspect.isclass(value):
                entry["members"] = documented(members(value), docs) if docs else members(value)
            found[f"{module.__name__}.{name}"] = entry
    return found


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for p in command.params for flag in p.opts + p.secondary_opts)
        for name, command in commands.items()
    }


def offered(config, command="run"):
    """The choices that the command lists when it refuses the unknown word in a config."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "c.toml")
        path.write_text(tomli_w.dumps(config))
        message = cli(command, path, "--out", Path(folder, "out")).stderr
    return re.search(r"Use one of: (.*)\.$", message.strip())[1].split(", ")


def config_keys():
    found = {"top level": offered(SPINS | {UNKNOWN: 1})}
    named = [("lattice", "kind", SPINS), ("hamiltonian", "model", SPINS), ("ansatz", "kind", SPINS)]
    named += [("ansatz", "kind", LINE), ("sampler", "kind", SPINS), ("optimizer", "kind", SPINS)]
    for table, key, base in named:
        kinds = [kind for kind in offered(base | {table: {key: UNKNOWN}}) if ":" not in kind]
        if table == "optimizer":  # The other names are Optax's.
            kinds = [kind for kind in kinds if kind in ("sr", "spring", "march", "adam", "sgd")]
        for kind in kinds:
            found[f"{table}: {kind}"] = offered(base | {table: {key: kind, UNKNOWN: 1}})
    for table in ("symmetry", "excited", "early_stopping"):
        found[table] = offered(SPINS | {table: {UNKNOWN: 1}})
    found["stages"] = offered(SPINS | {"stages": [{UNKNOWN: 1}]})
    found["terms"] = offered(SPINS | {"hamiltonian": {"terms": [{UNKNOWN: 1}]}})
    found["sweep"] = offered(SPINS | {"sweep": {UNKNOWN: [1]}}, "sweep")
    for table in ("search", "slurm", "seed"):
        own = {UNKNOWN: 1} | ({"low": 0} if table == "seed" else {})
        found[f"sweep: {table}"] = offered(SPINS | {"sweep": {table: own}}, "sweep")
    return found
