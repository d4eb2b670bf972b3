"""What a table's headings name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cosmos3.errors import InputError, suggest
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.migrations import STEP_CACHE
from cosmos3.request.reasoning import is_reasoning
from cosmos3.request.sources import FIELDS, FLAG_NAMES, FRAMEWORK_NAMES, REFUSED, WITHOUT_EFFECT

LABEL = "extra."
MAX_COLUMNS = 1000
KNOWN = (*FIELDS, *FRAMEWORK_NAMES, *FLAG_NAMES, *POLICY_KEYS, "additional_config", "format_version")
ROW_NUMBERS = re.compile(r"|#|unnamed:_\d+|__index_level_\d+__")  # As pandas and R head them.


@dataclass(frozen=True)
class Row:
    source: str  # The file and the line.
    cells: Sequence[Any]  # One for each heading.
    fault: str = ""


@dataclass(frozen=True)
class Table:
    source: str
    header: Sequence[str]
    rows: Sequence[Row]
    separator: str | None = None  # None if its cells are not all text, but have types.


def column_name(heading: str) -> str:
    """`Negative Prompt` is `negative_prompt`. A label keeps its spelling, unless `extra` itself was respelled."""
    heading = heading.removeprefix("#").strip() or heading
    if heading.startswith(LABEL):
        return heading
    name = heading.lower()
    return name if name.startswith(LABEL) else re.sub(r"[\s-]+", "_", name)


def is_known(name: str) -> bool:
    field = name.partition(".")[0]
    return field in (*KNOWN, *WITHOUT_EFFECT, *REFUSED, STEP_CACHE) or is_reasoning(field)


def named_columns(table: Table) -> dict[int, str]:
    """By position. Columns that are empty and unnamed, or that only number the rows, are left out."""
    if len(table.header) > MAX_COLUMNS:
        raise InputError(f"{table.source}: has more than {MAX_COLUMNS:,} columns. Delete some.")
    columns: dict[int, str] = {}
    faults = []
    for index, heading in enumerate(table.header):
        if ROW_NUMBERS.fullmatch(name := column_name(heading)):
            cells = (row.cells[index] for row in table.rows if not row.fault)
            if any(cell and (index or not str(cell).isdecimal()) for cell in cells if not isinstance(cell, int)):
                faults.append(f"column {index + 1} has values, but no name. Give it a heading, or delete it.")
        elif name in columns.values():
            faults.append(f"the column {heading!r} appears twice. Keep one.")
        elif not is_known(name) or name == LABEL:
            label = f"To keep it as a label, name it {LABEL + name!r}."
            faults.append(f"unknown column {heading!r:.80}. {suggest(name, KNOWN)} {label}")
        else:
            columns[index] = name
    if faults:
        raise InputError("\n".join(f"{table.source}: {fault}" for fault in faults))
    return columns
