"""Record what a release offers and stores, so that later ones can be held to it.

Copy the newest release's configs and own_code.py into a folder with a neutral path, since runs
remember it. There, with the release installed and tests/ on PYTHONPATH, run this file. Then move
that folder here, under the name of the release's commit, and never write to it again.
"""

import json
import tomllib
from pathlib import Path

import jax
import numpy as np
import public_surface
from commands import cli, run_stopping, steps_logged

import vmc
from vmc.config.hamiltonian import build_hamiltonian
from vmc.support.errors import Stopped


def record(config):
    tables, out = tomllib.loads(config.read_text()), Path("runs", config.stem)
    if "sweep" in tables:
        assert cli("sweep", config, "--out", out).exit_code == 0
        return {}
    if "evolution" in tables:
        assert cli("evolve", config, "--out", out).exit_code == 0
        return {}
    if config.stem.startswith("unfinished"):
        try:
            run_stopping(config.read_text(), out, lambda: steps_logged(out) >= 25, save_every=0)
        except Stopped:
            printed = None
    else:
        assert cli("run", config, "--out", out).exit_code == 0
        printed = cli("run", config, "--out", out).stdout
    model, params = vmc.load(out)
    with jax.enable_x64(True):
        configs = build_hamiltonian(tables).hamiltonian.space.random_configs(jax.random.key(0), 6)
        log_psi = np.asarray(model.apply(params, configs), complex)
    parts = [log_psi.real.tolist(), log_psi.imag.tolist()]
    return {"printed": printed, "configs": configs.tolist(), "log_psi": parts}


def write(name, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items()]
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write("flags.json", public_surface.flags())
    write("config_keys.json", public_surface.config_keys())
    write("runs.json", {path.stem: record(path) for path in sorted(Path().glob("*.toml"))})
    assert cli("measure", "runs/rbm", "--region", "0-1").exit_code == 0
    for lock in Path("runs").rglob(".lock"):
        lock.unlink()
