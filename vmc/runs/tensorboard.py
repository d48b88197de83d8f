"""The log, for TensorBoard."""

import contextlib
import os
from collections.abc import Callable, Iterator

from vmc.engine.blocks import LogRow
from vmc.support.extras import need_extra


@contextlib.contextmanager
def tensorboard_log(
    folder: str | os.PathLike[str], steps_done: int
) -> Iterator[Callable[[list[LogRow]], None]]:
    """Yield the function that writes each number of some rows of the log."""
    need_extra("tensorboardX", "tensorboard", "A TensorBoard log")
    from tensorboardX import SummaryWriter

    def write(rows: list[LogRow]) -> None:
        for row in rows:
            for name in ("energy", "error", "variance", "acceptance", "time", "residual"):
                if row.get(name) is not None:
                    writer.add_scalar(name, row[name], row["step"])

    # Steps that a killed run logged after its last checkpoint are taken back.
    with SummaryWriter(str(folder), purge_step=steps_done + 1, flush_secs=10) as writer:
        yield write
