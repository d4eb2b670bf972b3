"""What the tools' reports share: a table for the terminal, and a page whose template extends page.html."""

from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2


def as_table(rows: Sequence[Mapping[str, str]], left: Container[str]) -> list[str]:
    """A row maps headings to cells, and may lack some. The columns in `left` hold words, and the others figures."""
    columns = []
    for heading in dict.fromkeys(heading for row in rows for heading in row):
        cells = [heading, *(row.get(heading, "-") for row in rows)]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if heading in left else cell.rjust(width) for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def template(name: str, **filters: Callable[..., Any]) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= filters
    return environment.get_template(name)
