"""What all named models share: checked arguments, and the config that would build them again."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from vmc.lattices.lattice import Lattice
from vmc.support.checks import checked
from vmc.support.tables import arguments_for, without_none

T = TypeVar("T")


def named_model(build: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(build)
    def with_recipe(lattice: Lattice, **keys: Any) -> T:
        hamiltonian: Any = build(lattice, **keys)
        filled = arguments_for(build, without_none(keys), skip=["lattice"])
        filled = {key: list(x) if isinstance(x, tuple) else x for key, x in filled.items()}
        table = {"model": build.__name__, **filled}
        hamiltonian.recipe = {"lattice": lattice.recipe, "hamiltonian": table}
        return hamiltonian

    return checked(with_recipe)
