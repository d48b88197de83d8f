"""Steps in blocks, between which the host gets to log, save and stop."""

import math
import time
from typing import Any

from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.result import finite_or_none
from vmc.engine.step import MAX_BLOCK, Record, State, advance
from vmc.support.processes import largest

# One step's line of log.jsonl.
LogRow = dict[str, Any]

SECONDS_PER_BLOCK = 0.25
FLAGS = ("skipped", "inexact_solve")


class Stepper:
    """Takes a stage's steps, in blocks of about `SECONDS_PER_BLOCK`, or one by one if `stepwise`.

    The size of a block follows the clock and changes no result, as keys depend on the step alone.
    """

    def __init__(self, stepwise: bool = False) -> None:
        self._size = 1
        self._largest_size = 1 if stepwise else MAX_BLOCK

    def next_block(
        self, stage: PreparedStage, state: State, most: int
    ) -> tuple[State, list[LogRow]]:
        """The state after up to `most` steps, and their rows of the log."""
        done, count = int(state.step), min(self._size, self._largest_size, most)
        started = time.perf_counter()
        state, records = advance(stage.step_plan, state, count)
        rows = [
            _log_row(step, Record(*values), stage.hamiltonian.constant)
            for step, values in enumerate(records, done + 1)
        ]
        seconds_per_step = (time.perf_counter() - started) / count
        self._size = largest(math.ceil(SECONDS_PER_BLOCK / seconds_per_step))
        return state, rows


def _log_row(step: int, record: Record, constant: float) -> LogRow:
    record = record._replace(energy=record.energy + constant)
    numbers = {name: finite_or_none(value) for name, value in record._asdict().items()}
    del numbers["loss"]  # Only a loop of the user's has one.
    return {"step": step, **numbers, **{name: bool(numbers[name]) for name in FLAGS}}
