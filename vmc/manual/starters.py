"""`vmc init`: a first config for a named model, or a copy of an example."""

import textwrap
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from vmc import lattices
from vmc.config.file import read_config
from vmc.manual.keys import Choice, sections
from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.support.tables import Table

EXAMPLES = Path(str(resources.files("vmc") / "examples"))
RING, SQUARE = {"kind": "chain", "extent": [12]}, {"kind": "square", "extent": [4, 4]}
# For each model, a lattice that takes about a minute, and its keys that have no default.
STARTS: dict[str, tuple[Table, Table]] = {
    "ising": (RING, {"h": 1.0}),
    "long_range_ising": (RING, {"h": 2.0, "alpha": 3.0}),
    "heisenberg": (SQUARE, {}),
    "j1j2": (SQUARE, {"J2": 0.5}),
    "xxz": (RING, {"delta": 0.5}),
    "long_range_heisenberg": (RING, {"alpha": 3.0}),
    "haldane_shastry": (RING, {}),
    "kitaev": ({"kind": "honeycomb", "extent": [2, 3]}, {"K": -1.0}),
    "shastry_sutherland": (SQUARE, {"J": 0.8}),
    "rydberg": (RING, {"delta": 1.5, "radius": 1.2}),
    "hubbard": (RING | {"extent": [8]}, {"U": 4.0, "electrons": [4, 4]}),
    "t_v": (SQUARE, {"V": 1.0, "particles": 5}),
    "t_j": (RING | {"extent": [10]}, {"J": 0.4, "electrons": [3, 3]}),
    "bose_hubbard": (RING | {"extent": [8]}, {"U": 4.0, "particles": 8, "max_occupation": 3}),
    "kondo": (RING | {"extent": [6]}, {"J": 2.0}),
    "oscillators": (RING | {"extent": [8]}, {}),
    "rotors": (RING | {"extent": [4]}, {}),
    "sutherland": (RING | {"extent": [5]}, {}),
}
# Keys that every model of spins has, and that a first run does without.
LEFT_OUT = ("anisotropy", "dm", "ring_exchange", "field", "mu", "total_sz")
TEMPLATE = """\
# The {name} model.
{formula}

seed = 0
effort = "normal"  # "quick", "high" or a multiple of normal, which trades time for accuracy

[lattice]
{kinds}
{kind}
{extent}  # the cells along each axis
periodic = true

[hamiltonian]
model = "{name}"
{keys}
"""


def _models() -> dict[str, Choice]:
    own = (each for each in sections() if each.path == "hamiltonian")
    return {choice.name: choice for each in own for choice in each.choices if choice.name in STARTS}


def _examples() -> dict[str, Path]:
    paths = sorted(EXAMPLES.glob("*.toml"))
    return {path.stem: path for path in paths if not path.stem.startswith("bench_")}


def _comment(text: str) -> str:
    return textwrap.fill(text, 98, initial_indent="# ", subsequent_indent="# ")


def _line(key: str, value: Any) -> str:
    # The library would give each entry of a list its own line.
    return f"{key} = {value}" if isinstance(value, list) else tomli_w.dumps({key: value}).strip()


def starter(name: str) -> str:
    """The text of a short config for a named model."""
    model, (lattice, given), lines = _models()[name], STARTS[name], []
    for key in model.keys:
        value = given.get(key.name, key.default)
        if key.name not in LEFT_OUT and value is not None:
            lines += [_comment(f"{key.name}: {key.meaning}")] if key.meaning else []
            lines.append(_line(key.name, value))
    return TEMPLATE.format(
        name=name,
        formula=_comment(model.meaning),
        kinds=_comment(f"The kinds are {', '.join(lattices.__all__)}."),
        kind=_line("kind", lattice["kind"]),
        extent=_line("extent", lattice["extent"]),
        keys="\n".join(lines),
    )


def listing() -> str:
    """The named models with their formulas, and the examples with their first sentences."""
    models = {name: model.meaning for name, model in _models().items()}
    examples = {
        name: path.read_text("utf-8").splitlines()[0][2:] for name, path in _examples().items()
    }
    lines = []
    for heading, texts in (("vmc init MODEL", models), ("vmc init --example NAME", examples)):
        width = max(map(len, texts))
        lines += [
            "",
            heading,
            *(f"  {k:{width}}  {x.split('. ')[0].rstrip('.')}" for k, x in texts.items()),
        ]
    return "\n".join(lines[1:])


def write_starter(name: str, is_example: bool, out: Path | None) -> list[Path]:
    """Write the config, and beside it any module that it names. Nothing is written over."""
    alike = [each for each in _examples() if each.startswith(name.casefold())]
    if not is_example and alike and name.casefold() not in STARTS:
        raise InputError(
            f"{name} is no model. For an example, use vmc init --example {' or '.join(alike)}. "
            "vmc init alone lists the models too."
        )
    name = pick("The example", name, _examples()) if is_example else pick("The model", name, STARTS)
    out = out or Path(f"{name}.toml")
    if out.suffix.casefold() != ".toml" or any(each.is_file() for each in out.parents):
        raise InputError(f"--out {out} names no .toml file in a folder. Use one like {name}.toml.")
    texts = {out: _examples()[name].read_text("utf-8") if is_example else starter(name)}
    kind = read_config(_examples()[name]).get("ansatz", {}).get("kind", "") if is_example else ""
    if ":" in kind:
        module = kind.partition(":")[0] + ".py"
        texts[out.with_name(module)] = (EXAMPLES / module).read_text("utf-8")
    for path, text in texts.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == text.encode()):
            raise InputError(
                f"{path} exists already. Move it away, or name another file with --out."
            )
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return list(texts)
