"""The paths that the docs give lead somewhere."""

import re

from oracles import ROOT


def test_every_path_in_the_docs_exists():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    pages.remove(ROOT / "CHANGELOG.md")  # It names what has moved.
    text = "".join(page.read_text("utf-8") for page in pages)
    paths = re.findall(r"\b(?:scripts|tests|vmc|ansatz|samplers)/[a-z0-9_/]+\.(?:py|toml)", text)
    assert len(paths) > 30 and [path for path in paths if not (ROOT / path).is_file()] == []
