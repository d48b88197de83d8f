"""The `vmc` command.

It may import every room, and does so only once a command needs it, so that help is instant.
"""

from vmc.cli.commands import app as app
