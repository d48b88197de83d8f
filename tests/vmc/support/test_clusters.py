"""Cards, Slurm and file systems that this machine lacks, as stubs and mocks."""

import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import pytest
import submitit  # noqa: F401 (its import closes logging's handlers, so it must not come mid-test)
from commands import ended, started
from oracles import further

import vmc
from samplers.support import hardware, limits
from vmc.storage.folder import write_json
from vmc.support import compile_cache, joining, locks
from vmc.support.signals import StopRequest
from vmc.sweeps import slurm
from vmc.sweeps.local import Local
from vmc.sweeps.plan import Slurm, read_sweep
from vmc.sweeps.records import SweepFolder
from vmc.sweeps.search import Study
from vmc.sweeps.worker import Assignment, Machine


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Put a shell script on the PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def write(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.fixture
def four_cards(stub, tmp_path, monkeypatch):
    stub("nvidia-smi", 'for n in 0 1 2 3; do echo "GPU-$n, 40960"; done')
    (plugin := tmp_path / "stub-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: stub\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = stub\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", *hardware.SHARE_VARIABLES):
        monkeypatch.delenv(name, raising=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def slurm_task(index, tasks=2, nodes=1, job=7, step=0):
    numbers = {"JOB_ID": job, "STEP_ID": step, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes}
    numbers |= {"PROCID": index, "LOCALID": index, "NTASKS": tasks}
    numbers |= {"STEP_NODELIST": "rack[2-3]gpu[007-009,012],fat1"}
    return {f"SLURM_{name}": str(x) for name, x in numbers.items()}


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "3000", "job/step/memory.max": "max"}
            | {"job/cpu.max": "max 100000", "job/step/cpu.max": "250000 100000"},
        ),
        (
            "4:memory:/job/step\n3:cpu,cpuacct:/hidden\n2:cpuset:/\n",
            {"memory/job/memory.limit_in_bytes": "3000"}
            | {"memory/job/step/memory.limit_in_bytes": "9223372036854771712"}
            | {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_control_groups_limit_memory_and_cores(groups, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_settings", limits._settings.__wrapped__)
    for affinity, cores in [(64, 3), (2, 2)]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=affinity: set(range(n)))
        assert (limits.host_memory(), limits.core_count()) == (3000, cores)


def test_a_card_that_keeps_no_account_of_its_memory_is_asked_for_its_size(four_cards, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [mock.Mock(memory_stats=lambda: None)])
    assert hardware._present.__wrapped__() == hardware.Hardware(
        False, 30 * 2**30, count=jax.device_count()
    )
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.25")
    assert hardware._present.__wrapped__().memory == 10 * 2**30


def test_workers_that_share_a_card_share_its_memory(four_cards):
    local = Local(5, Machine(cores=8, memory=10**11, gpus=2, card_share=0.75), 9, StopRequest())
    found = [tuple(local.environment(slot).values()) for slot in range(5)]
    assert found == [("0", "0.25"), ("1", "0.375")] * 2 + [("0", "0.25")]
    assert Local(None, Machine(cores=8, memory=5 * 10**9), 9, StopRequest()).slots == 2


JOINING = """
import json, sys, jax
from vmc.support.joining import join
join(*json.loads(sys.argv[1]))
sys.stderr.write(jax.config.read("jax_cuda_visible_devices"))
"""


@pytest.mark.parametrize(
    ("by_slurm", "visible", "expected"),
    [
        (False, [None, None], ["0,1", "2,3"]),
        further(True, ["0,1", "2,3"], ["0,1", "0,1"]),
        further(True, ["0", "1"], ["0", "0"]),
    ],
    ids=["by hand", "a task for each node", "a card for each task"],
)
def test_processes_share_out_the_cards_that_they_see(by_slurm, visible, expected, four_cards):
    port, processes = free_port(), []
    for index, cards in enumerate(visible):
        flags = [None] * 3 if by_slurm else [f"127.0.0.1:{port}", 2, index]
        settings = slurm_task(index) | {"JAX_COORDINATOR_PORT": str(port)} if by_slurm else {}
        settings |= {"CUDA_VISIBLE_DEVICES": cards} if cards else {}
        program = [sys.executable, "-c", JOINING]
        processes.append(started(json.dumps(flags), program=program, **settings))
    assert sorted(map(ended, processes)) == [(0, cards) for cards in expected]


def test_steps_and_jobs_meet_on_different_ports(monkeypatch):
    def port(**numbers):
        with mock.patch.dict(os.environ, slurm_task(1, nodes=2, **numbers)):
            return joining._from_slurm().port

    with mock.patch.dict(os.environ, slurm_task(1, nodes=2)):
        assert joining._from_slurm().host == "rack2gpu007"
    assert len({port(job=job) for job in range(1000)}) == 1000
    assert len({port(step=step) for step in range(1000)}) == 1000
    assert len({port(job=job, step=step) for job in range(100) for step in range(4)}) == 400


def test_more_processes_than_cards_are_refused():
    with pytest.raises(vmc.InputError, match="2 processes on a have only 1 GPUs"):
        joining._own_cards([["a", ["GPU-0"], 1]] * 2 + [["b", ["GPU-1"], 1]], own=2)


@pytest.mark.parametrize("own", [0, 1])
def test_a_process_that_waits_in_vain_says_so(own, monkeypatch):
    monkeypatch.setattr(joining, "PATIENCE", 0.2)
    with pytest.raises(vmc.RunError, match="Not all 2 processes"):
        joining._roll_call(joining.Meeting("127.0.0.1", free_port(), 2, own), [])


def test_a_busy_port_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        with pytest.raises(vmc.InputError, match=r"in use.*--coordinator"):
            joining.join(address, 2, 0)


@pytest.mark.parametrize(
    ("terminal", "task", "joins"),
    [("/dev/pts/3", 1, False), (None, 1, True), ("/dev/pts/3", os.getpid(), True)],
    ids=["typed into the shell", "a step started from the shell", "the task itself"],
)
def test_only_a_command_in_the_shell_of_srun_runs_alone(terminal, task, joins, monkeypatch):
    monkeypatch.setattr("psutil.Process.terminal", lambda _: terminal)
    interactive = {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task)}
    with mock.patch.dict(os.environ, slurm_task(0) | interactive):
        assert (joining._from_slurm() is not None) == joins


def cluster_with(tmp_path, workers=None, **options):
    folder = SweepFolder(tmp_path / "sweep")
    cluster = slurm.Cluster(folder, Slurm(options=options), workers, StopRequest())
    return cluster, lambda n: [
        [Assignment(folder.run(f"r{k}"), {}, tmp_path, [])] for k in range(n)
    ]


@pytest.fixture
def submissions(stub, tmp_path):
    """The environment and the script of each call of sbatch. Jobs are numbered from 1."""
    (calls := tmp_path / "calls").mkdir()
    record = f'n=$(($(ls {calls} | wc -l) + 1)); env | cat - "$1" > {calls}/$n'
    stub("sbatch", f'{record}; echo "Submitted batch job $n"')
    stub("srun", "")
    return lambda: [path.read_text() for path in sorted(calls.iterdir())]


def test_jobs_inherit_the_way_to_slurm_and_nothing_of_the_job_above(submissions, tmp_path):
    kept = {"SLURM_CONF": "/a/slurm.conf", "SBATCH_ACCOUNT": "physics"}
    dropped = {"SLURM_JOB_ID": "5", "SLURM_CPU_BIND": "mask", "SRUN_CPUS_PER_TASK": "9"}
    with mock.patch.dict(os.environ, kept | dropped):
        cluster, tasks = cluster_with(tmp_path)
        cluster.submit(tasks(2))
        assert dropped.items() <= os.environ.items()
    (seen,) = submissions()
    assert all(f"{name}={value}" in seen for name, value in kept.items())
    assert not any(f"{name}=" in seen for name in dropped)


def test_filters_and_other_clusters_hide_no_live_job(submissions, stub, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    listing = 'case "$*" in *--clusters=far*) echo "CLUSTER: far"; echo 1_0;; esac'
    stub("squeue", f'[ -n "$SQUEUE_PARTITION" ] || {listing}')
    cluster, tasks = cluster_with(tmp_path, clusters="far")
    cluster.submit(tasks(2))
    assert cluster.busy() == {"r0"}


@pytest.mark.parametrize("workers", [2, None])
def test_workers_limits_all_of_a_sweeps_arrays(workers, submissions, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "LARGEST_ARRAY", 3)
    cluster, tasks = cluster_with(tmp_path, workers, dependency="afterok:99")
    cluster.submit(tasks(9))
    waits = [seen.split("--dependency=")[1].split()[0] for seen in submissions()]
    later = ["afterok:99,afterany:1", "afterok:99,afterany:1:2"] if workers else ["afterok:99"] * 2
    assert waits == ["afterok:99", *later]


def test_a_search_counts_trials_under_way(tmp_path):
    sweep = read_sweep({"sweep": {"seed": {"low": 0, "high": 9}, "search": {"trials": 2}}})
    study = Study(sweep, sweep.search, SweepFolder(tmp_path), {})
    assert study._study.sampler._constant_liar


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(request.param, "no flock")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(locks, "LOCK_PATIENCE", 0.3)


KILLED_ELSEWHERE = """
import os, pathlib, socket, sys
socket.gethostname = lambda: "another-node"
import vmc.support.locks as locks
locks.has_locks, locks.LEASE_SECONDS = lambda folder: False, 0.6
with locks.locked(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def test_without_flock_a_killed_run_frees_its_folder_and_a_live_one_does_not(no_flock, tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_ELSEWHERE, tmp_path], check=True)
    assert "another-node" in (tmp_path / locks.LEASE).read_text()
    with locks.locked(tmp_path):
        with pytest.raises(vmc.InputError, match="in use"), locks.locked(tmp_path):
            pass
        assert locks.is_locked(tmp_path)
    assert not locks.is_locked(tmp_path)


def test_a_run_that_has_lost_its_lease_writes_no_more(no_flock, tmp_path):
    with locks.locked(tmp_path):
        write_json(tmp_path / "log", 1)
        (tmp_path / locks.LEASE).unlink()  # As another process does on taking over.
        time.sleep(locks.LEASE_SECONDS)
        with pytest.raises(vmc.RunError, match="taken over"):
            write_json(tmp_path / "log", 2)
    assert json.loads((tmp_path / "log").read_text()) == 1


def test_without_flock_the_compile_cache_takes_no_lock(no_flock, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    compile_cache.keep_compiled_programs()
    assert settings["jax_compilation_cache_dir"] == str(tmp_path / "psigrad")
    assert "jax_compilation_cache_max_size" not in settings
