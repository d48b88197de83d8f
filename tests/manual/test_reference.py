"""The reference, the schema and the list of warnings say what the code does."""

import ast
import json
import pkgutil
import re
import runpy
import tomllib
import unicodedata
from collections import defaultdict

import jsonschema
import public_surface
import pytest
from commands import cli
from oracles import ROOT, thorough
from pages import PAGES, blocks

from vmc.families.catalogue import FAMILIES
from vmc.manual.keys import sections

SCHEMA = json.loads((ROOT / "docs/reference/config.schema.json").read_text("utf-8"))
DOCUMENTED = re.findall(r"^\| `(.+?)` \|", PAGES["docs/reference/warnings.md"], re.M)


def test_the_reference_is_what_the_code_writes():
    files = runpy.run_path(str(ROOT / "scripts/docs/write_reference.py"))["files"]()
    stale = [k for k, x in files.items() if (ROOT / "docs/reference" / k).read_text("utf-8") != x]
    assert not stale, "Run scripts/docs/write_reference.py."
    assert json.loads(cli("schema").stdout) == SCHEMA


def test_every_key_is_explained_unless_a_formula_shows_it():
    for section in sections():
        for owner in (section, *section.choices):
            spelt = (unicodedata.name(letter, letter).lower() for letter in owner.meaning)
            greek = " ".join(name for name in spelt if name.startswith("greek"))
            formula = owner.meaning + greek if section.path == "hamiltonian" else ""
            unexplained = {key.name for key in owner.keys if not key.meaning}
            if section.path != "hamiltonian.constraints":  # Its places are those of a term.
                assert {name for name in unexplained if name not in formula} == set(), owner[0]
    kinds = {x.name for each in sections() if each.path == "ansatz" for x in each.choices}
    assert {each.kind for each in FAMILIES} <= kinds


@thorough
def test_the_listed_keys_are_those_that_the_commands_accept():
    listed = defaultdict(set)
    for section in sections():
        parent, _, name = section.path.rpartition(".")
        listed[parent] |= {name} - {"", "KEY"}
        listed[section.path] |= {key.name for key in section.keys}
        for choice in section.choices:
            listed[section.path] |= {section.chooser}
            if section.part != "fermions":  # Its jastrow has other keys than that of spins.
                listed[f"{section.path}: {choice.name}"] |= {key.name for key in choice.keys}
    paths = {"top level": "", "terms": "hamiltonian.terms", "sweep: seed": "sweep.KEY"}
    paths |= {"sweep: search": "sweep.search", "sweep: slurm": "sweep.slurm"}
    paths["optimizer: sgd"] = "optimizer: adam"
    for place, accepted in public_surface.config_keys().items():
        path = paths.get(place, place)
        ours = listed[path] | listed[path.partition(":")[0]]
        if path == "":
            ours -= {"sweep", "evolution"}  # They have commands of their own.
        if path == "sweep":
            ours |= listed[""] - {"sweep"}
        if path == "hamiltonian: custom":
            ours -= {"electrons", "particles", "bosons", "max_occupation", "double_occupancy"}
        assert ours == set(accepted), place


def test_the_schema_passes_every_config_that_is_shown_or_stored():
    stored = ROOT.glob("tests/releases/*/runs/*/config.toml")
    texts = [path.read_text("utf-8") for path in (*ROOT.glob("vmc/examples/*.toml"), *stored)]
    texts += [block.code for page in PAGES for block in blocks(page) if block.language == "toml"]
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    validator = jsonschema.Draft202012Validator(SCHEMA)
    assert len(texts) > 70
    for text in texts:
        validator.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "sampler.sample = 5",
        "sampler.samples = 0",
        'lattice.kind = "sqare"',
        'effort = "max"',
        'hamiltonian.terms = [{operator = "X"}]',
        "sweep.slurm.gpus = 0.5",
        "sweep.wokers = 2",
        'ansatz = {kind = "rbm", alhpa = 2}',
        'ansatz = {kind = "rbm", width = 2}',
        'lattice = {kind = "chain", basis = [[0]]}',
        "stages = [{steps = 1, sampler = {sampels = 3}}]",
    ],
)
def test_the_schema_marks_a_slip(text):
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(tomllib.loads(text))


def words_of(node):
    texts = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
    return " ".join(text for text in texts if isinstance(text, str))


def messages_in(tree):
    """What is warned, added to warnings or notes, or given back by a function of warnings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.search(
            r"(warn|(warnings|notes)\.append|Stalled)$", ast.unparse(node.func)
        ):
            yield node.args[0]
        elif isinstance(node, ast.Assign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if re.search(r"(\b|_)(warnings?|notes?|doubt)$|^flaws\[", ast.unparse(target), re.I):
                yield node.value
        elif isinstance(node, ast.FunctionDef) and re.search(r"warnings?$|_doubts$", node.name):
            yield from (
                x for x in ast.walk(node) if isinstance(x, ast.Yield | ast.Return | ast.Tuple)
            )


def test_every_warning_has_an_entry_and_every_entry_a_warning():
    paths = [
        path for package in public_surface.PACKAGES for path in ROOT.glob(f"{package}/**/*.py")
    ]
    trees = [ast.parse(path.read_text("utf-8")) for path in paths]
    messages = {words_of(node) for tree in trees for node in messages_in(tree)}
    entries_of = {
        text: [x for x in DOCUMENTED if all(words in text for words in x.split(" … "))]
        for text in messages
        if len(text.split()) > 5
    }
    assert [text for text, entries in entries_of.items() if not entries] == []
    # Each entry is the only one of some warning, so none could be deleted unnoticed.
    assert [entry for entry in DOCUMENTED if [entry] not in entries_of.values()] == []


def test_every_function_that_the_method_names_exists():
    names = re.findall(r"`((?:vmc|ansatz|samplers)\.[\w.]+)`", PAGES["docs/method.md"])
    assert len(names) > 12 and all(callable(pkgutil.resolve_name(name)) for name in names)
