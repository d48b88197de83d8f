"""What Typer and Click do for the commands, which some of their versions get wrong together."""

import pytest
import typer
from commands import cli

from vmc.cli.commands import app

COMMANDS = list(typer.main.get_command(app).commands)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_help_and_names_a_missing_argument(name):
    assert "Usage:" in cli(name, "--help").stdout
    if name not in ("init", "schema"):
        assert "Missing argument" in cli(name).stderr
