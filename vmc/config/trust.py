"""Which code a folder may name: what the user has run from here, or has in their own project.

A folder can say anything, so all the evidence comes from elsewhere. Nothing here imports a module.
"""

import ast
import contextlib
import hashlib
import os
import re
import shlex
import sys
import sysconfig
import tomllib
from collections import defaultdict
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import platformdirs

from vmc.config.passed import is_passed
from vmc.storage.folder import is_output, write_atomically
from vmc.storage.stored_names import StoredName
from vmc.support.errors import InputError, RunError
from vmc.support.tables import Table, mapped

CODE_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*:\w+")

# The same as the record on disk, for a home folder that cannot be written.
_named_in_this_process: dict[str, list[str]] = defaultdict(list)


def names_in(config: Any) -> list[str]:
    """Each `module:name` that the user has written into a config."""
    values: list[Any] = []
    mapped(config, values.append)
    texts = (x for x in values if isinstance(x, str) and not isinstance(x, StoredName))
    return [text for text in texts if CODE_NAME.fullmatch(text) and not is_passed(text)]


def remember_names(config: Table, modules: Path) -> None:
    """Note the code that the user runs, so that their folders open from here with no question."""
    for name in names_in(config):
        with contextlib.suppress(RunError):
            _remember(name, str(modules.resolve()))


def trust(name: str, modules: Path | None) -> Path:
    """Let folders name this code, when they are opened from here. It returns the module's file."""
    if not CODE_NAME.fullmatch(name):
        raise InputError(f"{name!r} is not valid. Write it as module:name, such as my_models:Net.")
    folder = str(modules.resolve()) if modules else ""
    if not (file := source_of(name, [folder] if folder else search_path([]))):
        raise InputError(
            f"The module {name.partition(':')[0]} is not in {modules or 'this folder'}. Name the "
            "folder that holds it with --in."
        )
    _remember(name, folder)
    return file


def _digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:32]


def _record() -> Path:
    return platformdirs.user_state_path("psigrad") / "trusted"


def _remember(name: str, folder: str) -> None:
    """In a file of its own, so that processes need no lock."""
    key = _digest(Path.cwd(), name)
    _named_in_this_process[key].append(folder)
    write_atomically(_record() / key / _digest(folder), os.fsencode(folder))


def remembered_folder(name: StoredName) -> str | None:
    """Where the user had this code, when they ran it from here or from a folder above.

    What the run's folder says only chooses among those. It is "" for an installed module.
    """
    folders = list[str]()
    for place in (Path.cwd(), *Path.cwd().parents):
        key = _digest(place, name)
        folders += reversed(_named_in_this_process.get(key, []))
        with contextlib.suppress(OSError):
            files = [file for file in (_record() / key).iterdir() if not file.suffix]
            files.sort(key=os.path.getmtime, reverse=True)
            folders += [os.fsdecode(file.read_bytes()) for file in files]
    return name.modules if name.modules in folders else next(iter(folders), None)


def is_in_output(path: Path) -> bool:
    """Whether it is, or lies in, the folder of a run or of a sweep."""
    path = path.resolve()
    return any(map(is_output, (path, *path.parents)))


def search_path(projects: list[Path]) -> list[str]:
    """These, the working directory and Python's own path, but for any in a run's folder."""
    own = (str(folder.resolve()) for folder in (*projects, Path.cwd()))
    entries = dict.fromkeys([*(entry for entry in own if entry not in sys.path), *sys.path])
    return [entry for entry in entries if not is_in_output(Path(entry))]


def source_of(name: str, path: list[str]) -> Path | None:
    """The file of a name's module, found without running any package above it."""
    spec = None
    for part in name.partition(":")[0].split("."):
        if not (spec := PathFinder.find_spec(part, path)):
            return None
        path = list(spec.submodule_search_locations or [])
    return Path(spec.origin).absolute() if spec and spec.origin else None


def is_in_own_config(name: StoredName, project: Path) -> bool:
    """Whether a config of the user's has this name too, here or in their project's folder."""
    places = [place for place in (project, Path.cwd()) if not is_in_output(place)]
    for file in (file for place in places for file in place.glob("*.toml")):
        with contextlib.suppress(OSError, tomllib.TOMLDecodeError):
            tables = tomllib.loads(file.read_text("utf-8-sig", "replace"))
            # A pyproject.toml names its commands in the same way.
            if "hamiltonian" in map(str.casefold, tables) and name in names_in(tables):
                return True
    return False


def is_own_class(name: StoredName, project: Path) -> bool:
    """Whether a module of the user's own project defines a class of this name."""
    module, _, member = name.partition(":")
    file = source_of(name, search_path([project]))
    if not file or is_in_output(file) or _is_installed(file):
        return False
    # A name such as from_a_colleague.net reaches into what was unpacked together with the run.
    depth = module.count(".") + (file.stem == "__init__")
    if depth and name.folder.resolve().is_relative_to(file.parents[depth - 1].resolve()):
        return False
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    return any(isinstance(x, ast.ClassDef) and x.name == member and x.bases for x in statements)


def _is_installed(file: Path) -> bool:
    is_standard = file.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or bool({"site-packages", "dist-packages"} & {*file.parts})


def refusal(key: str, name: StoredName) -> InputError:
    """It says what to type, for anyone who has read the code and wants to run it."""
    if not CODE_NAME.fullmatch(name):
        return InputError(f"{key} = {name!r} in {name.folder} is no module:name. Restore the run.")
    module, command = name.partition(":")[0], f"vmc trust {name}"
    places = [x for x in (name.modules, str(name.folder), ".") if x.isprintable() and x]
    if file := source_of(name, search_path([])):
        cure = f"read {file}, and type\n  {command}\n"
    elif place := next((x for x in places if source_of(name, [os.path.abspath(x)])), None):
        file = source_of(name, [os.path.abspath(place)])
        cure = f"read {file}, and type\n  {command} --in {shlex.quote(place)}\n"
    else:
        cure = f"get the module {module}, read it, and type\n  {command} --in ITS_FOLDER\n"
    return InputError(
        f"{key} = {name!r} is code that the folder {name.folder} names, and that you have not run "
        f"from here. A folder is not allowed to run code by itself. If you trust it, {cure}"
        "Then try again. vmc status and vmc report need no code."
    )
