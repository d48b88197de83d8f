"""Write the pages of docs/reference that come from the code. A test fails while they differ."""

import importlib
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import typer

from vmc.cli.commands import app
from vmc.evolution.result import Evolution
from vmc.lattices.lattice import Lattice
from vmc.manual.docstrings import Docstring
from vmc.manual.keys import REQUIRED, Choice, Key, Section, sections
from vmc.manual.schema import config_schema

REFERENCE = Path(__file__).parents[2] / "docs/reference"
NOTICE = "<!-- Written by scripts/docs/write_reference.py. Edit the docstrings, and run that. -->"
MODULES = ["vmc", "vmc.lattices", "vmc.models", "ansatz"]
MODULES += ["samplers", "samplers.bijectors", "samplers.distributions"]
# Classes that are returned and never called, and the methods that are public.
RETURNED: dict[str, list[type]] = {"vmc": [Evolution], "vmc.lattices": [Lattice]}
METHODS = {
    "Result": ["log_psi"],
    "Evolution": ["log_psi"],
    "Hamiltonian": ["constrained"],
    "Operator": ["dagger"],
    "Lattice": ["bonds", "pairs", "twisted", "without"],
    "PairDeterminant": ["from_mean_field"],
    "PairPfaffian": ["from_mean_field"],
    "Autoregressive": ["draw"],
    "Training": ["init", "step"],
    "Sampler": ["init", "step"],
    "Objective": ["local_values"],
}
NOT_PUBLIC = {"ansatz.Projected": ["particles"]}
NOT_CALLED = (
    "Result",
    "GFMCResult",
    "Spectrum",
    "PhaseDiagram",
    "Evolution",
    "Lattice",
    "Sampler",
    "Objective",
)


def _escaped(text: str) -> str:
    """Outside of code, where Markdown would read these characters."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"([*|]|\](?=[(\[]))", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _sentence(text: str) -> str:
    """With a capital, unless it starts with a symbol."""
    return _escaped(re.sub(r"^(?!log )[a-z](?=[a-z]*[ ,])", lambda x: x[0].upper(), text))


def _table(heading: list[str], rows: Iterable[list[str]]) -> str:
    """Without the columns that are empty."""
    columns = [column for column in zip(heading, *rows, strict=True) if any(column[1:])]
    first, *others = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([first, "|---" * len(columns) + "|", *others])


def _default(key: Key) -> str:
    if key.default is REQUIRED:
        return "required"
    if isinstance(key.default, float):
        return f"{key.default:g}".replace("e-0", "e-")
    return "" if key.default is None else json.dumps(key.default)


def _listed(keys: Iterable[Key]) -> str:
    return ", ".join(f"`{key.name}`" + (f" ({x})" if (x := _default(key)) else "") for key in keys)


def _key_rows(section: Section) -> Iterator[list[str]]:
    """A row for each key and meaning. With it, the choices that have it, unless all do."""
    holders: dict[tuple[str, str], list[tuple[Choice, Key]]] = {}
    for choice in section.choices:
        for key in choice.keys:
            if key.meaning:
                holders.setdefault((key.name, key.meaning), []).append((choice, key))
    for key in section.keys:
        if key.meaning:
            yield [
                f"`{key.name}`",
                "all" if section.choices else "",
                _default(key),
                _sentence(key.meaning),
            ]
    for (name, meaning), held in holders.items():
        lacking = [f"`{x.name}`" for x in section.choices if x not in [own for own, _ in held]]
        kinds = ", ".join(f"`{choice.name}`" for choice, _ in held)
        if len(lacking) < len(held) - 1:
            kinds = f"all but {', '.join(lacking)}" if lacking else "all"
        defaults: dict[str, list[str]] = {}
        for choice, key in held:
            defaults.setdefault(_default(key), []).append(f"`{choice.name}`")
        usual, *others = defaults
        unusual = (f"{x or 'optional'} for {', '.join(defaults[x])}" for x in others)
        yield [f"`{name}`", kinds, "; ".join(filter(None, [usual, *unusual])), _sentence(meaning)]


def _section(section: Section) -> Iterator[str]:
    name = f"[[{section.path}]]" if section.is_list else f"[{section.path}]"
    yield f"## {name if section.path else 'Top level'}" + f" for {section.part}" * bool(
        section.part
    )
    yield _escaped(section.meaning)
    if section.choices:
        rows = (
            [f"`{x.name}`", _escaped(x.meaning), _listed(k for k in x.keys if not k.meaning)]
            for x in section.choices
        )
        yield _table([f"`{section.chooser}`", "Meaning", "Couplings (defaults)"], rows)
    if key_rows := list(_key_rows(section)):
        yield _table(["Key", "For", "Default", "Meaning"], key_rows)


def config_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "[Configs](../guide/config.md) shows how to write one. A key with no default here may be "
        "left out, unless it is marked as required. An editor can read the same keys from "
        "[the schema](config.schema.json)."
    )
    for section in sections():
        yield from _section(section)


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "Bad input exits with 2, before any training. A run that fails exits with 1, and one that "
        "has saved and stopped on a signal with 75."
    )
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        usage = [x.metavar for x in command.params if x.param_type_name == "argument"]
        options = [x for x in command.params if x.param_type_name == "option"]
        usage += [f"{x.opts[0]} {x.metavar}" for x in options if x.required]
        yield f"## vmc {name}"
        yield f"`{' '.join(['vmc', name, *usage])}`"
        yield _escaped(command.help)
        rows = [
            [
                " or ".join(
                    f"`{flag} {x.metavar}`" if x.metavar else f"`{flag}`" for flag in flags
                ),
                "" if x.default is None or x.default is False else json.dumps(x.default),
                _escaped(x.help),
            ]
            for x in options
            if (flags := x.opts + x.secondary_opts)
        ]
        if rows:
            yield _table(["Option", "Default", "Meaning"], rows)


def _signature(name: str, definition: Any) -> str:
    """With no annotations, and only the defaults that can be written down."""

    class Shown(str):
        __repr__ = str.__str__

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if not (
            default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        ):
            default = Shown(np.dtype(default).name if parameter.name == "dtype" else "...")
        return parameter.replace(annotation=parameter.empty, default=default)

    hidden = {"self", *NOT_PUBLIC.get(name, ())}
    if hasattr(definition, "setup"):  # Flax adds two fields to a module.
        hidden |= {"parent", "name"}
    parameters = inspect.signature(definition).parameters.values()
    text = f"{name}{inspect.Signature([plain(x) for x in parameters if x.name not in hidden])}"
    return textwrap.fill(text, 80, subsequent_indent="    ")


def _described(name: str, definition: Any, depth: int) -> Iterator[str]:
    docstring = Docstring.of(definition)
    yield f"{'#' * depth} {name}"
    is_error = inspect.isclass(definition) and issubclass(definition, Exception)
    if not (is_error or definition.__name__ in NOT_CALLED):
        yield f"```text\n{_signature(name, definition)}\n```"
    yield from map(_escaped, docstring.paragraphs)
    entries = dict(docstring.entries)
    for base in getattr(definition, "__mro__", [])[1:]:
        if base.__module__.startswith(tuple(MODULES)):
            inherited = Docstring.of(base).entries.items()
            arguments = inspect.signature(definition).parameters
            entries |= {
                names: text
                for names, text in inherited
                if names not in entries and names[0] in arguments
            }
    if entries:
        yield "\n".join(
            f"- {', '.join(f'`{x}`' for x in names)}: {_escaped(text)}"
            for names, text in entries.items()
        )
    for method in METHODS.get(definition.__name__, []):
        yield from _described(f"{definition.__name__}.{method}", getattr(definition, method), 4)


def python_page() -> Iterator[str]:
    yield "# Python interface"
    yield (
        "All that is public. [Using Python](../guide/python.md) shows how the parts fit together. "
        "A name that is not in this manual may change between releases."
    )
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=str.casefold):
            if not inspect.ismodule(definition := getattr(module, name)):
                yield from _described(f"{module.__name__}.{name}", definition, 3)
        for returned in RETURNED.get(module.__name__, []):
            yield from _described(returned.__name__, returned, 3)


def files() -> dict[str, str]:
    pages = {"config": config_page, "commands": commands_page, "python": python_page}
    texts = {f"{name}.md": "\n\n".join([*page(), NOTICE]) + "\n" for name, page in pages.items()}
    return texts | {"config.schema.json": json.dumps(config_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for name, text in files().items():
        (REFERENCE / name).write_text(text, "utf-8")
