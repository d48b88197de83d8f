"""What a program may rely on: the flags of the commands, and the keys of a config."""

import re
import tempfile
from pathlib import Path

import tomli_w
import typer
from commands import cli

from vmc.cli.commands import app

PACKAGES = ("vmc", "ansatz", "samplers")
SPINS = {"lattice": {"kind": "chain", "extent": 4}, "hamiltonian": {"model": "heisenberg"}}
LINE = SPINS | {"hamiltonian": {"model": "oscillators"}}
UNKNOWN = "zzzzzz"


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
