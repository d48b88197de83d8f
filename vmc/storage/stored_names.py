"""Names of code that a folder gives, kept apart from those that the user gives."""

from pathlib import Path
from typing import Any, Self

from vmc.support.tables import mapped


class StoredName(str):
    """A text such as `module:name` from a folder, which anyone may have written.

    folder: the run or the sweep that holds it. modules: where that says the module was.
    """

    folder: Path
    modules: str

    def __new__(cls, text: str, folder: Path, modules: str) -> Self:
        name = super().__new__(cls, text)
        name.folder, name.modules = folder, modules
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        """It stays what it is in a copy, and in a sweep's worker."""
        return type(self), (str(self), self.folder, self.modules)


def as_stored(config: Any, folder: Path, modules: str = "") -> Any:
    """A config from this folder, with a mark on each text that could name code."""

    def marked(value: Any) -> Any:
        may_name_code = isinstance(value, str) and ":" in value
        return StoredName(value, folder, modules) if may_name_code else value

    return mapped(config, marked)
