"""Cylinders of the triangular and the kagome lattice, by the names that papers use.

YCn closes after n bonds along a line of bonds, and YCn-m lands m bonds further along the cylinder.
XCn closes across such lines, after n of the rows between them.
"""

import re
from typing import Annotated, Any

from vmc.support.errors import InputError

Cylinder = Annotated[str, 'a name such as "YC6", "YC8-2" or "XC4"']


def cylinder_shape(
    name: str, length: Any, periodic: Any, sites_per_vector: int
) -> tuple[list[list[int]], list[bool]]:
    """Its periods in cells, and which of them wrap. The open axis is a₁."""
    if not (parts := re.fullmatch(r"(?i)(x|y)c-?(\d{1,4})(?:-(\d{1,4}))?", name.strip())):
        raise InputError(f'cylinder = {name!r} is not valid. Use a name such as "YC6" or "XC4".')
    is_x, around, shift = parts[1] in "xX", int(parts[2]), int(parts[3] or 0)
    step = sites_per_vector * (2 if is_x else 1)
    if not around or around % step or shift % sites_per_vector or (is_x and shift):
        raise InputError(
            f"cylinder = {name!r} does not close on this lattice. Use a multiple of {step} around"
            + (", with no shift." if is_x else f", and of {sites_per_vector} for any shift.")
        )
    length = length[0] if isinstance(length, list) and len(length) == 1 else length
    if not isinstance(length, int) or periodic not in (True, [False, True]):
        raise InputError(
            f"cylinder = {name!r} fixes the circumference and the boundaries. Give extent as one "
            "number, the cells along the cylinder, and leave periodic out."
        )
    back = around // 2 if is_x else shift
    return [[length, 0], [-back // sites_per_vector, around // sites_per_vector]], [False, True]
