"""A Markdown extension that turns LaTeX into MathML, which the site shows with no script."""

import html
import re

from latex2mathml.converter import convert
from markdown import Extension, Markdown
from markdown.postprocessors import Postprocessor

FORMULA = re.compile(r'(<(span|div) class="arithmatex">)\s*\\[(\[](.*?)\\[)\]]\s*(</\2>)', re.S)


def _as_mathml(found: re.Match[str]) -> str:
    display = "block" if found[2] == "div" else "inline"
    mathml = convert(html.unescape(found[3]), display=display)
    # A browser would space the bars of |ψ| as it does a plus sign.
    mathml = re.sub(r"<mo(?=[^>]*>&#x0007C;)", '<mo lspace="0" rspace="0"', mathml)
    return found[1] + mathml + found[4]


class _Formulas(Postprocessor):
    def run(self, text: str) -> str:
        return FORMULA.sub(_as_mathml, text)


class MathML(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.postprocessors.register(_Formulas(md), "mathml", priority=0)
