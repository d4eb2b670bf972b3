"""A table is a `.csv` or `.tsv` file or, with the extra `parquet`, a `.parquet` file.

The separator is the comma, semicolon, tab or `|` that yields the most known headings. Under a single heading there is
none. The header lies in the first 30 lines, in any letter case, and may have spaces for underscores. A dot names a part
of a field, as in `edge.weight`. A title above the header and comments that start with `# ` are skipped with a warning.
Empty rows, repeated headers and pandas' row numbers are skipped too.

A table may have 256 MiB, also once unpacked, with 1,000,000 lines and 1,000 columns. A CSV may have 20,000,000 cells,
each of 131,072 characters.
"""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from cosmos3.errors import InputError, suggest, warn
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.documents import MAX_BYTES, MAX_VALUES, read_text
from cosmos3.request.migrations import STEP_CACHE
from cosmos3.request.sources import FIELDS, FLAG_NAMES, FRAMEWORK_NAMES, REFUSED, WITHOUT_EFFECT
from cosmos3.request.text import is_reasoning

LABEL = "extra."
MAX_COLUMNS, MAX_CELLS = 1000, 20 * MAX_VALUES
KNOWN = (*FIELDS, *FRAMEWORK_NAMES, *FLAG_NAMES, *POLICY_KEYS, "additional_config", "format_version")
ROW_NUMBERS = re.compile(r"|#|unnamed:_\d+|__index_level_\d+__")  # As pandas and R head them.
ONE_COLUMN = "\x1f"  # Under a lone heading, a comma is a part of the text.
SEPARATORS = (ONE_COLUMN, ",", ";", "\t", "|")
HEADER_LINES, HEADER_CHARACTERS = 30, 2**16  # The header lies within these.
PADDING = re.compile(r'\A[\s\ufeff\u200b]*+(?:="(.*)"|(.*[^\s\ufeff\u200b\x1a])?)', re.DOTALL)
_reader = partial(csv.reader, skipinitialspace=True, strict=True)
UNIT = re.compile(r"\([^()]{1,12}\)|\[[^\[\]\d]{1,12}\]")
TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


@dataclass(frozen=True)
class TableRow:
    source: str  # The file and the line.
    cells: Sequence[Any]  # One for each heading.
    fault: str = ""


@dataclass(frozen=True)
class Table:
    source: str
    header: Sequence[str]
    rows: Sequence[TableRow]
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


def read_delimited(path: Path) -> Table:
    text = read_text(path)
    if text.count("\n") > MAX_VALUES:
        raise InputError(f"{path}: has more than {MAX_VALUES:,} lines. Split it.")
    start, separator = _find_header(path, text)
    too_many_cells = InputError(f"{path}: has more than {MAX_CELLS:,} cells. Split it.")
    if text.count(separator) > MAX_CELLS:
        raise too_many_cells
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    unread = _records(path, lines, start, separator)
    _, header = next(unread)
    if len(header) * len(lines) > MAX_CELLS:  # A short row is filled up.
        raise too_many_cells
    titles = [n for n, line in enumerate(lines[:start], 1) if line.strip(f'"{separator} \n') and "sep=" not in line[:5]]
    if titles:
        where = f"line {titles[0]} is" if len(titles) == 1 else f"lines {titles[0]} to {titles[-1]} are"
        warn(f"{path}: {where} above the header, and skipped.")
    # Files that were joined repeat their header.
    records = [(n, cells) for n, cells in unread if any(cells) and not _is_header_again(cells, header)]
    comments = {n for n, cells in records if lines[n - 1].startswith(("# ", "```")) and len(cells) == 1}
    if comments:
        warn(f"{path}: {len(comments)} comment line(s) are skipped, from line {min(comments)} on.")
    records = [(n, cells) for n, cells in records if n not in comments]
    ends_in_separator = len(records) > 1 and all(cells[len(header) :] == [""] for _, cells in records)
    rows = []
    for n, cells in records:
        fault = ""
        if len(cells) > len(header) and not ends_in_separator:
            fault = (
                f"has {len(cells)} cells, but the header has {len(header)}. "
                f'Put text that holds {separator!r} in straight quotes, as in "one{separator} two".'
            )
        elif n == records[-1][0] and cells[0].lower().rstrip(":") in TOTALS and len(header) > 1:
            fault = "looks like a row of totals. Delete it, or move it up if it is a sample."
        elif n == records[0][0] and all(map(UNIT.fullmatch, filter(None, cells))):
            fault = "looks like a row of units. Delete it."
        elif separator == "," and ", " not in lines[start]:
            _warn_of_split_prompt(f"{path}, line {n}", lines[n - 1], header, cells)
        rows.append(TableRow(f"{path}, line {n}", cells + [""] * (len(header) - len(cells)), fault))
    return Table(str(path), header, rows, separator)


def _find_header(path: Path, text: str) -> tuple[int, str]:
    """The line and the separator that give the most known headings; of equals, the first.

    `csv.Sniffer` counts characters, so the commas in prompts and in decimals mislead it.
    """
    best, most = (0, ""), 0
    for index, line in enumerate(islice(io.StringIO(text[:HEADER_CHARACTERS]), HEADER_LINES)):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                names = [column_name(_trimmed(cell)) for cell in next(_reader([line], delimiter=separator))]
                # A label's name may hold anything, but not the rest of a header that was split at the wrong sign.
                known = sum(is_known(name) and not set(name) & set(SEPARATORS) for name in names)
                if known > most:
                    best, most = (index, separator), known
    if not most:
        first = text.strip().partition("\n")[0]
        problem = f"starts with {first!r:.80}, and has no header that names a field" if first else "is empty"
        raise InputError(f"{path}: {problem}. Head the columns as in: name,prompt,seed,extra.my_label")
    return best


def _records(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins."""
    reader, line = _reader(lines[start:], delimiter=separator), start + 1
    try:
        for cells in reader:
            _check_columns(f"{path}, line {line}", len(cells))
            yield line, list(map(_trimmed, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        fix = 'Close each quote at the end of its cell, and write a quote inside it as "".'
        raise InputError(f"{path}, line {line}: is not valid CSV ({error}). {fix}") from None


def _check_columns(source: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{source}: has more than {MAX_COLUMNS:,} columns. Delete some.")


def _trimmed(cell: str) -> str:
    """Also of `="007"`, which keeps a spreadsheet from reading a number."""
    match = PADDING.match(cell)
    return (match[1] or match[2] or "") if match else ""


def _is_header_again(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and all(a.lower() == b.lower() for a, b in zip(cells, header, strict=True))


def _warn_of_split_prompt(source: str, line: str, header: list[str], cells: list[str]) -> None:
    """With an empty cell left off its end, a row that lacks its quotes still has the right length."""
    for heading, following, cell, rest in zip(header, header[1:], cells, cells[1:], strict=False):
        if (
            ", " in line
            and rest[:1].isalpha()
            and f"{cell}, {rest}" in line
            and column_name(heading).endswith("prompt")
        ):
            warn(f"{source}: {heading} ends at a comma, and {rest!r:.40} is read as {following}. If not, add quotes.")


def read_parquet(path: Path) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"{path}: Parquet needs pyarrow. Install the extra `parquet`.") from None

    try:
        file = pq.ParquetFile(pa.OSFile(str(path)))  # Given a name, pyarrow would take a URL for another file system.
        _check_columns(str(path), file.metadata.num_columns)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        too_large = InputError(f"{path}: expands past {MAX_VALUES:,} rows or {MAX_BYTES // 2**20} MiB. Split it.")
        if file.metadata.num_rows > MAX_VALUES or max(size, 8 * sum(chunk.num_values for chunk in chunks)) > MAX_BYTES:
            raise too_large
        # Every row may repeat one long text, so all are measured, a few at a time, before any is kept.
        batches = partial(file.iter_batches, min(MAX_BYTES // 8 // max(size, 1) + 1, 4096))
        if any(read > MAX_BYTES for read in accumulate(batch.nbytes for batch in batches())):
            raise too_large
        records: list[tuple[Any, ...]] = []
        header = file.schema_arrow.names
        for batch in batches():
            table = pa.Table.from_batches([batch]).flatten()  # A struct's members become `extra.weather`.
            # Through text, so that a float32 0.4 is not 0.4000000059604645.
            columns = [c.cast("string").cast("float64") if c.type == pa.float32() else c for c in table.columns]
            header = table.column_names
            records += zip(*(map(_cell, column.to_pylist()) for column in columns), strict=True)
    except InputError:
        raise
    except (UnicodeDecodeError, PydanticSerializationError):
        raise InputError(f"{path}: holds binary data. Save pictures as files, and give their paths.") from None
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error}). Check the path, or write it again.") from None
    filled = [(n, cells) for n, cells in enumerate(records, 1) if any(cell is not None for cell in cells)]
    rows = [TableRow(f"{path}, row {n}", cells) for n, cells in filled]
    return Table(str(path), [heading.strip() for heading in header], rows)


def _cell(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else to_jsonable_python(value)
