"""Every snippet and config of the manual runs, in its page's order and with few steps."""

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
from commands import cli, slurm_is_local
from pages import PAGES, blocks

import vmc
from vmc.sampling.settings import SampleCounts

# What a config's fragment is completed with, and what the folders that pages name are made from.
RING = {"lattice": {"kind": "chain", "extent": 8}, "hamiltonian": {"model": "ising", "h": 1.0}}
FEW_STEPS = ["optimizer.steps=4", "sampler.samples=64", "sampler.final_samples=1024"]
LESS = {
    "run": [f"--set={key}" for key in FEW_STEPS],
    "sweep": [f"--set={key}" for key in [*FEW_STEPS, "sweep.workers=1"]],
    "evolve": ["--set=evolution.time=0.05", "--set=evolution.every=0.05"],
    "spectrum": ["--effort=quick"],
}
LESS_IN_SHELL = " ".join(f'{name}) less="{" ".join(words)}";;' for name, words in LESS.items())
SHELL = f"""
set -e
vmc() {{
    case $1 in {LESS_IN_SHELL} *) less="";; esac
    command vmc "$@" $less
}}
"""
# Snippets with these texts take over 20 seconds, or need the folder of one that does.
SLOW = (
    *("def solve(h, out)", "vmc.fit(", "vmc.gfmc(", "vmc gfmc ", 'kind = "transformer"}]'),
    *("runs/order", "runs/critical", "runs/dimer", "runs/ring", "runs/transition", "runs/cluster"),
    *("runs/plateau", "runs/kagome"),
)
# These are measured or projected to a precision, which takes hours on states of a few steps.
TRAINED_IN_FULL = {"runs/order", "runs/critical"}
# .ci/run makes the environment, with the README's own command.
INSTALLS = re.compile(
    r"^(python3 -m venv \.venv( && .*pip install .*?)?( && |$)|\. \.venv.*|pip .*)"
)


@pytest.fixture(scope="session")
def earlier_runs(tmp_path_factory):
    """Makes the folder that a page takes for granted."""
    folder = tmp_path_factory.mktemp("earlier")

    @functools.cache
    def made(name):
        command, tables = {
            "ground": ("run", {}),
            "scan": ("sweep", {"sweep": {"hamiltonian.h": [0.5]}}),
            "quench": ("evolve", {"evolution": {"start": "+x", "time": 0.05}}),
        }[name]
        (config := folder / f"{name}.toml").write_text(tomli_w.dumps(RING | tables))
        assert cli(command, config, "--out", folder / name, *LESS[command]).exit_code == 0
        if command == "run":
            assert cli("measure", folder / name, "--samples", 256).exit_code == 0
        return folder / name

    return made


@pytest.fixture
def few_steps(monkeypatch):
    ground_state, evolve = vmc.ground_state, vmc.evolve

    def briefly(*arguments, **keys):
        sampler = SampleCounts(samples=64, final_samples=1024)
        return ground_state(*arguments, **{"sampler": sampler, **keys, "steps": 4})

    monkeypatch.setattr(vmc, "ground_state", briefly)
    monkeypatch.setattr(
        vmc, "evolve", lambda *arguments, **keys: evolve(*arguments, **keys | {"time": 0.1})
    )


def in_shell(script):
    lines = (INSTALLS.sub("", line).replace(".venv/bin/", "") for line in script.splitlines())
    lines = [line for line in lines if line and not line.startswith("pytest")]
    if all(re.fullmatch(r"vmc [^&>]*", line) for line in lines):
        for line in lines:  # In this process, which has imported and traced much of it already.
            _, command, *arguments = shlex.split(line)
            less = [] if TRAINED_IN_FULL.intersection(arguments) else LESS.get(command, [])
            done = cli(command, *arguments, *less)
            assert done.exit_code == 0, line + done.output
        return ""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", "\n".join([SHELL, *lines, "wait"])],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, script + done.stderr
    return done.stdout


def run_config(text, number):
    config = RING | tomllib.loads(text)
    if config["hamiltonian"].keys() == {"disorder"}:
        config["hamiltonian"] |= RING["hamiltonian"]
    if "evolution" in config:
        config["evolution"] = {"start": "+x", "time": 1} | config["evolution"]
    command = "evolve" if "evolution" in config else "run"
    if sweep := config.get("sweep"):
        command = "check" if "slurm" in sweep else "sweep"  # test_slurm.py submits such jobs.
        config["sweep"] = {"seed": [0]} if sweep.keys() == {"slurm"} else {}
        config["sweep"] |= sweep | (
            {"search": sweep["search"] | {"trials": 2}} if "search" in sweep else {}
        )
        for values in config["sweep"].values():
            if isinstance(values, dict) and "count" in values:
                values["count"] = 2
    Path(name := f"config_{number}.toml").write_text(tomli_w.dumps(config))
    in_shell(f"vmc {command} {name}" + f" --out out_{number}" * (command != "check"))


def is_slow(block):
    return any(text in block.code for text in SLOW)


def cases():
    for page in PAGES:
        if not all(map(is_slow, blocks(page))):
            yield pytest.param(page, False, marks=[pytest.mark.thorough, pytest.mark.manual])
        if any(map(is_slow, blocks(page))):
            yield pytest.param(page, True, marks=[pytest.mark.slow, pytest.mark.manual])


@pytest.mark.parametrize(("page", "with_slow"), list(cases()))
def test_a_page_runs_as_written(page, with_slow, tmp_path, monkeypatch, request, capsys, few_steps):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    snippets = [block for block in blocks(page) if with_slow or not is_slow(block)]
    code, names = "".join(block.code for block in snippets), {"__name__": "page"}
    if "import netket" in code:  # It sets JAX's precision and mesh for the whole process.
        if not importlib.util.find_spec("netket"):
            pytest.skip("NetKet is not installed")
        Path("page.py").write_text(code, "utf-8")
        assert not re.search(r"\bnan\b", in_shell("python page.py"))
        return
    if "vmc/examples" in code:
        shutil.copytree(Path(vmc.__file__).with_name("examples"), "vmc/examples")
    for name in {*re.findall(r"(?<!--out )runs/(ground|scan|quench)\b", code)}:
        if f"--out runs/{name}" not in code:
            shutil.copytree(request.getfixturevalue("earlier_runs")(name), f"runs/{name}")

    for number, block in enumerate(snippets):
        if block.file:
            Path(block.file).write_text(block.code, "utf-8")
            checks = {"python": f"python {block.file}", "sh": f"bash -n {block.file}", "toml": ""}
            in_shell((checks | {"ini": ""})[block.language])
        elif block.language == "python":
            exec(block.code, names)
            output = capsys.readouterr().out
            assert not re.search(r"\bnan\b", output)
            assert re.search(r"\d", output) or "print(" not in block.code
        elif block.language == "toml":
            run_config(block.code, number)
            if block.code.startswith("[sweep.slurm]"):
                on_slurm = block.code
        elif "--no-wait" in block.code:
            if slurm_is_local():
                config = Path(re.search(r"\S+\.toml", block.code)[0])
                config.write_text(config.read_text("utf-8") + on_slurm, "utf-8")
                in_shell(block.code)
        else:
            assert block.language == "sh"
            in_shell(block.code)
