"""Measure the figures of the manual again, and write its pages from the results.

The templates in pages/ name each benchmark that they need. One is skipped if this machine has
already run it on the same source, so the same command resumes after a stop. It needs Linux.
"""

import argparse
import functools
import os
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import results
import templates
from results import ROOT, Benchmark, Result, Setting

BENCHMARKS = ROOT / "scripts/benchmarks"
Task = Callable[[Benchmark], Result | None]


def run(benchmark: Benchmark, setting: Setting, out: Path) -> Result | None:
    """On the cores of the calling thread, with no compiled programs at hand. None if it fails."""
    script, *arguments = shlex.split(benchmark.command)
    arguments = [word.replace("OUT", str(out)) for word in arguments]
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, BENCHMARKS / script, *arguments],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
    if done.returncode == -signal.SIGINT:  # The user has stopped it, which is no failure to show.
        return None
    if done.returncode:
        print(f"failed: {benchmark.command}\n{done.stderr[-2000:]}", file=sys.stderr)
        return None
    if results.uncommitted() or results.setting().source != setting.source:
        sys.exit("The source has changed meanwhile. Commit it, and give the command again.")
    return results.result_of(benchmark, setting, done.stdout)


def run_all(benchmarks: list[Benchmark], teams: list[list[int]], task: Task) -> int:
    """Each team of cores takes one benchmark at a time. Returns the number that failed."""
    free, failures = queue.SimpleQueue[list[int]](), 0
    for team in teams:
        free.put(team)
    pool = ThreadPoolExecutor(len(teams), initializer=lambda: os.sched_setaffinity(0, free.get()))
    try:
        for each in as_completed([pool.submit(task, x) for x in benchmarks]):
            if result := each.result():
                results.store(result)
                print(f"done: {result['command']}", flush=True)
            failures += result is None
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/remeasure", description=__doc__)
    parser.add_argument("only", nargs="*", help="only the benchmarks whose command has such a text")
    parser.add_argument("--list", action="store_true", help="say what is left to do, and stop")
    parser.add_argument("--again", action="store_true", help="repeat those that are done too")
    parser.add_argument("--missing", action="store_true", help="keep any result, however old")
    parser.add_argument("--pages", action="store_true", help="only write the pages")
    args = parser.parse_args()
    if args.pages:
        return templates.write()

    named = [x for x in templates.benchmarks() if any(t in x.command for t in args.only or [""])]
    if not named:
        parser.error(f"No benchmark's command has {' or '.join(args.only)}. --list shows them.")
    setting, stored = results.setting(), results.stored()
    done = {x for x in stored if args.missing or results.is_from(stored[x], setting)}
    left = [x for x in named if args.again or x.command not in done]
    if args.list:
        return print(*(x.command for x in left), sep="\n")

    if changed := results.uncommitted():
        sys.exit(f"A result names the commit that gave it, so commit these first:\n{changed}")
    (out := setting.folder).mkdir(parents=True, exist_ok=True)
    if args.again:  # The runs that are there would be taken as they are.
        out = Path(tempfile.mkdtemp(prefix="again_", dir=out))
    task = functools.partial(run, setting=setting, out=out)
    cores, failures = sorted(os.sched_getaffinity(0)), 0
    if len(cores) < 2 and any(x.is_timed for x in left):
        parser.error("The timed benchmarks need two cores, and this process may use only one.")
    try:
        failures += run_all([x for x in left if x.is_timed], [cores[:2]], task)
        failures += run_all([x for x in left if not x.is_timed], [[x] for x in cores], task)
    except KeyboardInterrupt:
        if args.again:
            sys.exit("Stopped. --again starts over, so name only the benchmarks that are left.")
        sys.exit("Stopped. The same command goes on from here.")
    finally:
        templates.write()
    if failures:
        sys.exit(f"{failures} failed. The same command tries them again.")


if __name__ == "__main__":
    main()
