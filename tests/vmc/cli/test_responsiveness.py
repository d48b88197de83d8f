"""Long waits: a command says what it is doing, and a signal does not wait for it."""

import json
import signal
import sys
import time

from commands import SMALL, cli, ended, log_in, result_in, started, steps_logged, wait_for
from oracles import thorough

from vmc.support import activity

# From its second block on, a step takes for ever in compiled code, where no Python handler runs.
STUCK = """
import jax, vmc.support.signals, vmc.engine.blocks
vmc.support.signals.catching_signals.__wrapped__.__defaults__ = (0.5, lambda number: None, False)
advance = vmc.engine.blocks.advance

def stuck(plan, state, count):
    if int(state.step):
        print("stuck", flush=True)
        jax.lax.while_loop(lambda x: x < 2, lambda x: x / 2 + 0.1, 1.0).block_until_ready()
    return advance(plan, state, count)

vmc.engine.blocks.advance = stuck
from vmc.cli import app
app()
"""


@thorough
def test_a_signal_is_obeyed_in_the_middle_of_a_step(tmp_path):
    (tmp_path / "c.toml").write_text(SMALL + "[optimizer]\nsteps = 60")
    arguments = "run", tmp_path / "c.toml", "--out", tmp_path / "a", "--save-every", 0
    process = started(*arguments, program=[sys.executable, "-c", STUCK])
    wait_for(lambda: process.stdout.readline() == "stuck\n", process)
    time.sleep(0.5)
    process.send_signal(signal.SIGTERM)
    status, errors = ended(process)
    assert status == 75 and "Run the same command" in errors and steps_logged(tmp_path / "a") == 1
    assert cli(*arguments).exit_code == 0
    assert result_in(tmp_path / "a")["resumed_from"] == [1] and len(log_in(tmp_path / "a")) == 60


def test_a_silent_command_says_what_it_is_doing_and_keeps_its_json_clean(command, monkeypatch):
    def waiting_for_a_word(*arguments):
        before = activity._current.last_word
        while activity._current.last_word == before:
            time.sleep(0.01)
        return -2.0

    monkeypatch.setattr(activity, "LONGEST_SILENCE", 0.1)
    monkeypatch.setattr("vmc.cli.exact.exact_energy", waiting_for_a_word)
    run = command("exact", SMALL, "--json")
    assert "diagonalising among 6 states" in run.stderr and json.loads(run.stdout)["energy"] == -2
