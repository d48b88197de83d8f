"""Features whose libraries are optional."""

import importlib.util

from vmc.support.errors import InputError


def need_extra(module: str, extra: str, feature: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f'{feature} needs {module}. In the psigrad folder, run: pip install ".[{extra}]"'
        )
