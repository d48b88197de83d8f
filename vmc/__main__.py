from vmc.cli import app

app(prog_name="vmc")
