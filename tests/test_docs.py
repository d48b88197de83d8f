"""The docs' Python examples run. Those that train a whole model are behind -m slow."""

import re

import pytest
from oracles import ROOT

EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{k}", marks=[pytest.mark.slow] * ("import vmc" in code))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for k, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_prints_finite_numbers(code, capsys):
    exec(code, {"__name__": "example"})
    output = capsys.readouterr().out
    assert re.search(r"\d", output) and not re.search(r"\bnan\b", output)
