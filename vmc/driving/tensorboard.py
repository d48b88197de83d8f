"""The log, for TensorBoard."""

import contextlib
import os
from collections.abc import Callable, Iterator

from vmc.support.extras import need_extra
from vmc.training.divergence import Row
from vmc.training.state import Progress


@contextlib.contextmanager
def tensorboard_log(
    folder: str | os.PathLike[str] | None, start: Progress
) -> Iterator[Callable[[Progress, list[Row]], None]]:
    """Yield the listener that writes each number of the log, if there is a folder."""
    if folder is None:
        yield lambda progress, rows: None
        return
    need_extra("tensorboardX", "tensorboard", "A TensorBoard log")
    from tensorboardX import SummaryWriter

    def write(progress: Progress, rows: list[Row]) -> None:
        for row in rows:
            for name in ("energy", "error", "variance", "acceptance"):
                if row[name] is not None:
                    writer.add_scalar(name, row[name], row["step"])

    # Steps that a killed run logged after its last checkpoint are taken back.
    with SummaryWriter(str(folder), purge_step=len(start.history) + 1, flush_secs=10) as writer:
        yield write
