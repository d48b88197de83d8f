"""What the system allows this process: cores, memory and graphics cards."""

import functools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

# Containers and batch systems set their limits through Linux's control groups.
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Card(NamedTuple):
    name: str
    memory: int


def core_count() -> int:
    """The cores that this process may run on, or fewer if its share of their time is limited."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    shares = [
        *(_share(*text.split()) for (text,) in _settings("", "cpu.max")),
        *(_share(*texts) for texts in _settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")),
    ]
    return math.ceil(min([allowed, *shares]))


def host_memory() -> int:
    """The bytes that this process may hold."""
    texts = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(text) for (text,) in texts if text != "max")])


def cards() -> list[Card]:
    """The NVIDIA cards that this process may open, found without claiming any."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(command, capture_output=True, text=True)
    rows = [line.split(", ") for line in listing.stdout.splitlines() if not listing.returncode]
    # A card that shares the host's memory reports no size.
    return [
        Card(name, int(size) * 2**20 if size.isdigit() else host_memory()) for name, size in rows
    ]


def _share(quota: str, period: str) -> float:
    return int(quota) / int(period) if quota.isdigit() else math.inf


@functools.cache
def _settings(controller: str, *names: str) -> list[list[str]]:
    """What these files say, in this process's group and in each above it.

    controller: as version 1 of the control groups names it. Version 2 has one tree, with no name.
    """
    folders: list[Path] = []
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [GROUPS / controller / group for group in (own, *own.parents)]
    limited = [folder for folder in folders if (folder / names[0]).exists()]
    return [[(folder / name).read_text().strip() for name in names] for folder in limited]
