"""A file as numbered lines, and errors that point at one."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from vmc.support.errors import InputError

MOST_BYTES = 2**26
LONGEST_QUOTE = 60


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def error(self, cause: str) -> InputError:
        quote = self.text[:LONGEST_QUOTE] + "…" * (len(self.text) > LONGEST_QUOTE)
        return InputError(f"{self.path}, line {self.number}, {quote!r}: {cause}")

    def numbers(self, count: int | None = None, text: str | None = None) -> list[float]:
        """All that the line holds, or this part of it. Fortran's 1.0d-3 is read too."""
        words = re.findall(r"[^\s,()\[\]]+", self.text if text is None else text)
        try:
            found = [float(word.lower().replace("d", "e")) for word in words]
        except ValueError:
            found = [math.nan]
        if not all(map(math.isfinite, found)) or len(found) != (count or len(found) or 1):
            wanted = {None: "numbers", 1: "a number"}.get(count, f"{count} numbers")
            raise self.error(f"expected {wanted}. Correct the line, or get the whole file.")
        return found

    def integers(self, count: int | None = None, text: str | None = None) -> list[int]:
        found = self.numbers(count, text)
        if not all(number.is_integer() and abs(number) < 2**31 for number in found):
            raise self.error("expected whole numbers, below 2³¹. Correct the line.")
        return list(map(int, found))


def read_lines(path: Path) -> list[Line]:
    """Without blank lines, and without comments, which start with //, # or !."""
    if not path.is_file():
        raise InputError(f"{path} is no file. Correct the path.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise InputError(
            f"{path} has {size:,} bytes, past the limit of {MOST_BYTES:,}. Write the model again "
            "with fewer orbitals or a shorter range."
        )
    # Bytes of another encoding do no harm in a comment, and are refused anywhere else.
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8 or ASCII. Save it as that.")
    each = (re.split(r"//|#|!(?!\])", line)[0].strip() for line in text.split("\n"))
    return [Line(path, number, own) for number, own in enumerate(each, 1) if own]


def cut_short(path: Path, missing: str) -> InputError:
    return InputError(f"{path} is cut short: it lacks {missing}. Get the whole file.")
