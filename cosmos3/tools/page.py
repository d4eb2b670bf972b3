"""What the tools' reports share: a table for the terminal, and templates for a page in the style of page.css."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2


def as_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Names on the left, and figures on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def templates(**filters: Callable[..., Any]) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= filters
    return environment
