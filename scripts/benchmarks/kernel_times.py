"""Profile a workload's step, and list the kernels that take longest. Each line printed is JSON."""

import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax
import workloads

from vmc.engine.step import advance
from vmc.support.devices import full_precision

MOST_KERNELS = 20
# Their events span those of the kernels within them.
CONTAINERS = ("while", "cond", "call", "command_buffer")


def kernel_events(trace: Path) -> list[tuple[str, float]]:
    """The name and the milliseconds of each launch, on a card's streams or a CPU's threads."""
    planes = list(jax.profiler.ProfileData.from_file(str(trace)).planes)
    cards = [plane for plane in planes if plane.name.startswith("/device:GPU")]
    lines = [line for card in cards for line in card.lines if line.name.startswith("Stream")]
    events = [event for line in lines for event in line.events]
    if not cards:
        events = [event for plane in planes for line in plane.lines for event in line.events]
        events = [event for event in events if "hlo_op" in dict(event.stats)]
    return [(x.name, x.duration_ns / 1e6) for x in events if not x.name.startswith(CONTAINERS)]


if __name__ == "__main__":
    args = workloads.argument_parser(__doc__).parse_args()
    with full_precision(), tempfile.TemporaryDirectory() as folder:
        run = workloads.begun(workloads.workload_config(args.workload, args.size))
        state, _ = advance(run.stage.step_plan, run.state, 2)
        with jax.profiler.trace(folder):
            start = time.perf_counter()
            advance(run.stage.step_plan, state, args.steps)
            step_ms = 1e3 * (time.perf_counter() - start) / args.steps
        events = kernel_events(next(Path(folder).rglob("*.xplane.pb")))
    if not events:
        raise SystemExit("The profile holds no kernels. On a GPU, JAX needs CUPTI to see them.")
    launches, totals = Counter(name for name, _ in events), dict[str, float]()
    for name, milliseconds in events:
        totals[name] = totals.get(name, 0) + milliseconds / args.steps
    whole = {"step_ms": round(step_ms, 2), "kernels_ms": round(sum(totals.values()), 2)}
    print(json.dumps({"workload": args.workload, **whole, "launches": len(events) // args.steps}))
    for name in sorted(totals, key=totals.__getitem__, reverse=True)[:MOST_KERNELS]:
        own = {"ms": round(totals[name], 3), "launches": launches[name] // args.steps}
        print(json.dumps({"kernel": name[:80]} | own))
