"""Running `vmc`, and looking at what it leaves."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from typer.testing import CliRunner

from vmc.cli.commands import app
from vmc.config.writing import plan_config
from vmc.runs.load import read_run
from vmc.runs.runner import Watching
from vmc.runs.training_folder import train_in_folder
from vmc.training.planning import plan_run

RING = '[lattice]\nkind = "chain"\nextent = [4]\n[hamiltonian]\nmodel = "heisenberg"\n'
SMALL = RING + "[sampler]\nsamples = 32\nfinal_samples = 1024\n"
VMC = [sys.executable, "-m", "vmc"]


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def started(*arguments, program=VMC, **environment):
    command = [*program, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def ended(process):
    """Its exit status and its errors."""
    try:
        errors = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    return process.returncode, errors


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, ended(process)
        time.sleep(0.002)


def steps_logged(folder):
    log = folder / "log.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def log_in(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def outcome(folder):
    """All that must not depend on interruptions, to the last bit."""
    last = max((folder / "checkpoints").glob("*.msgpack"))
    return result_in(folder) | {"resumed_from": None}, log_in(folder), last.read_bytes()


def planned(config, modules):
    """A config's plan before any survey of its Sz sectors, and the config filled in."""
    plan = plan_run(read_run(config, modules))
    return plan, plan_config(plan.request)


def run_stopping(config, out, should_stop, modules=Path(), **watching):
    """A config's text, run in a folder until `should_stop` says so."""
    watching = Watching(should_stop=should_stop, **watching)
    return train_in_folder(tomllib.loads(config), modules, out, watching)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.split()


def slurm_is_local():
    """On a real cluster the tests would spend someone's allocation."""
    asked = "timeout", "2", "sinfo", "--noheader", "--format=%n"
    return shutil.which("sinfo") and set(slurm(*asked)) == {socket.gethostname().split(".")[0]}
