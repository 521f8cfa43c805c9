"""Fills in the C++ templates."""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Sequence

from inductor_safe.host import environment


@functools.cache
def template(name: str) -> list[str]:
    """A template's lines, without its opening comment."""
    lines = (environment.templates_dir() / f"{name}.cpp.in").read_text().splitlines()
    return list(itertools.dropwhile(lambda line: line.startswith("//"), lines))


def filled(name: str, /, **fields: str | Sequence[str]) -> list[str]:
    """A field that stands alone on its line takes a list of lines, indented as it is."""
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    lines = []
    for line in template(name):
        block = fields.get(line.strip().removeprefix("$"))
        if block is None or isinstance(block, str):
            lines.append(string.Template(line).substitute(texts))
        else:
            lines += [line[: line.index("$")] + part for part in block]
    return lines
