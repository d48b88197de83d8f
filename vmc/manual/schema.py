"""The JSON Schema of a config, from which an editor completes keys and marks misspelt ones."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from vmc.manual.keys import REQUIRED, Key, sections
from vmc.support.tables import Table

# For a class or a function of the user's.
Imported = Annotated[str, pydantic.Field(pattern=":")]
# The values of keys that the user names: couplings, and swept keys.
FURTHER_KEYS: dict[str, Any] = {"hamiltonian": Any, "sweep": list | dict}


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and a key is its own title."""

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def config_schema() -> Table:
    """Each key is in its usual letter case. The rules between keys are left to `vmc check`."""
    schema = _table("").model_json_schema(schema_generator=_ForToml)
    about = {"title": "A config of psigrad", "$schema": _ForToml.schema_dialect}
    return schema | about | {"description": "Only [lattice] and [hamiltonian] are required."}


@functools.cache
def _table(path: str) -> Any:
    """A model of its keys. If it has kinds, a union of one model for each, tagged by its name."""
    parts = [section for section in sections() if section.path == path]
    listed = [*(key for part in parts for key in part.keys), *_inner_tables(path)]
    shared = {key.name: key for key in listed}.values()
    choices = [choice for part in parts for choice in part.choices]
    if path == "hamiltonian":  # In an evolution, a coupling may be a formula or a table.
        choices = [x._replace(keys=[k._replace(annotation=Any) for k in x.keys]) for x in choices]
    first, further = parts[0], FURTHER_KEYS.get(path)

    def of_kind(name: str, tag: Any, meaning: str, further: Any = further) -> Any:
        own = [key for choice in choices if choice.name == name for key in choice.keys]
        chooser = {first.chooser: (tag, pydantic.Field(description=meaning))}
        return _model(f"{path} {name}", meaning, [*shared, *own], further, chooser)

    of_any_kind = [key for choice in choices for key in choice.keys]
    options = [_model(path, first.meaning, [*shared, *of_any_kind], further, {})]
    if named := {choice.name: choice.meaning for choice in choices if ":" not in choice.name}:
        kinds = _either(of_kind(name, Literal[name], meaning) for name, meaning in named.items())
        options.append(Annotated[kinds, pydantic.Field(discriminator=first.chooser)])
    if choices and first.is_open:
        options.append(of_kind("own", Imported, "Code of your own.", Any))
    if path == "optimizer":  # Its names depend on the version of Optax.
        options.append(of_kind("adam", str, "An optimiser of Optax's."))
    return _either(options)


def _inner_tables(path: str) -> list[Key]:
    inner = {}
    for section in sections():
        parent, _, name = section.path.rpartition(".")
        if parent == path and name not in ("", "KEY"):  # The name of a swept key is the user's.
            table: Any = _table(section.path)
            inner[name] = list[table] if section.is_list else table
    if path == "stages":
        inner |= {name: _table(name) for name in ("symmetry", "sampler", "optimizer")}
    return [Key(name, table, None, "") for name, table in inner.items()]


def _model(name: str, meaning: str, keys: list[Key], further: Any, tag: Table) -> Any:
    """further: the type of the keys that are not listed, if it takes any."""
    fields = {key.name: _field([each for each in keys if each.name == key.name]) for key in keys}
    if further:
        fields["__pydantic_extra__"] = dict[str, further]
    extra: Any = "allow" if further else "forbid"
    config = pydantic.ConfigDict(extra=extra, arbitrary_types_allowed=True)
    return pydantic.create_model(
        name or "config", __doc__=meaning, __config__=config, **tag | fields
    )


def _field(alike: list[Key]) -> Any:
    """Of a key that several kinds may share. None is required: a stage or `--set` may give it."""
    meaning = next((key.meaning for key in alike if key.meaning), "")
    about: Table = {"description": meaning[:1].upper() + meaning[1:] or None}
    default, *others = {key.default for key in alike}
    if others or default in (None, REQUIRED, math.inf):
        about["default_factory"] = type(None)
    else:
        about["default"] = default
    return _either(key.annotation for key in alike), pydantic.Field(**about)


def _either(options: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, options)
