from vmc.cli.commands import app

app(prog_name="vmc")
