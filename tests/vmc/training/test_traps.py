"""When a small system starts again."""

from types import SimpleNamespace

import numpy as np
import pytest
from commands import planned

from vmc.training.divergence import WINDOW
from vmc.training.traps import is_trapped

RING = {"lattice": {"kind": "chain", "extent": 8}, "hamiltonian": {"model": "heisenberg"}}


@pytest.mark.parametrize(("fall", "is_a_trap"), [(0.0, True), (1.0, False)])
def test_a_state_that_is_still_falling_is_in_no_trap(fall, is_a_trap, tmp_path, x64):
    history = [{"energy": x, "variance": 0.01} for x in np.linspace(-2 + fall, -2, WINDOW)]
    run = SimpleNamespace(stage_index=0, steps_done=WINDOW, restarts=0, history=history)
    assert is_trapped(planned(RING, tmp_path)[0], run) == is_a_trap
