"""The raw results: what each benchmark printed, on which machine, and from which commit."""

import datetime
import hashlib
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FILE = ROOT / "docs/measured/results.jsonl"
PACKAGES = ("vmc", "ansatz", "samplers")
Result = dict[str, Any]


class Benchmark(NamedTuple):
    """command: a script of scripts/benchmarks and its arguments. OUT is a folder for its runs.

    is_timed: whether it needs two cores and an idle machine. The others get a core each.
    """

    command: str
    is_timed: bool


class Setting(NamedTuple):
    """source: a digest of the packages, which stays the same through commits to other files."""

    commit: str
    source: str
    machine: str

    @property
    def folder(self) -> Path:
        """For the benchmarks' runs, which must not outlast the source or the machine."""
        digest = hashlib.sha256(self.machine.encode()).hexdigest()[:6]
        return ROOT / "runs/remeasure" / f"{self.source}_{digest}"


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _machine() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    family = f" (family {cpu['cpu family']})" if "cpu family" in cpu else ""
    versions = f"Python {platform.python_version()}, JAX {importlib.metadata.version('jax')}"
    return f"{cpu.get('model name', platform.machine())}{family}, {versions}"


def uncommitted() -> str:
    return _git("status", "--porcelain", *PACKAGES, "scripts/benchmarks")


def setting() -> Setting:
    trees = _git("rev-parse", *(f"HEAD:{package}" for package in PACKAGES))
    source = hashlib.sha256(trees.encode()).hexdigest()[:12]
    return Setting(_git("rev-parse", "--short", "HEAD"), source, _machine())


def is_from(result: Result, setting: Setting) -> bool:
    return (result["source"], result["machine"]) == (setting.source, setting.machine)


def result_of(benchmark: Benchmark, setting: Setting, printed: str) -> Result:
    """It keeps the lines that are JSON. Infinity is not, and becomes null."""
    texts = (line for line in printed.splitlines() if line.startswith("{"))
    lines = [json.loads(text, parse_constant=lambda _: None) for text in texts]
    date = datetime.date.today().isoformat()
    return {"command": benchmark.command, **setting._asdict(), "date": date, "lines": lines}


def stored() -> dict[str, Result]:
    lines = FILE.read_text("utf-8").splitlines() if FILE.exists() else []
    return {result["command"]: result for result in map(json.loads, lines)}


def store(result: Result) -> None:
    found, draft = stored() | {result["command"]: result}, FILE.with_suffix(".tmp")
    lines = (json.dumps(found[command], ensure_ascii=False) + "\n" for command in sorted(found))
    draft.write_text("".join(lines), "utf-8")
    draft.replace(FILE)  # So a stop never leaves half a file.
