"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from cosmos3.errors import InputError, warn
from cosmos3.request.documents import MAX_VALUES, read_text
from cosmos3.request.tables.columns import Row, Table, column_name, is_known

ONE_COLUMN = "\x1f"  # Under a lone heading, a comma is a part of the text.
SEPARATORS = (ONE_COLUMN, ",", ";", "\t", "|")
HEADER_LINES, HEADER_CHARACTERS = 30, 2**16  # The header lies within these.
PADDING = re.compile(r'\A[\s\ufeff\u200b]*+(?:="(.*)"|(.*[^\s\ufeff\u200b\x1a])?)', re.DOTALL)
_reader = partial(csv.reader, skipinitialspace=True, strict=True)
UNIT = re.compile(r"\([^()]{1,12}\)|\[[^\[\]\d]{1,12}\]")
TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


def read_delimited(path: Path) -> Table:
    text = read_text(path)
    if text.count("\n") > MAX_VALUES:
        raise InputError(f"{path}: has more than {MAX_VALUES:,} lines. Split it.")
    lines = io.StringIO(text).readlines()
    start, separator = _find_header(path, text)
    if text.count(separator) > 20 * MAX_VALUES:
        raise InputError(f"{path}: has more than {20 * MAX_VALUES:,} cells. Split it.")
    titles = [n for n, line in enumerate(lines[:start], 1) if line.strip(f'"{separator} \n') and "sep=" not in line[:5]]
    if titles:
        where = f"line {titles[0]} is" if len(titles) == 1 else f"lines {titles[0]} to {titles[-1]} are"
        warn(f"{path}: {where} above the header, and skipped.")
    (_, header), *records = _records(path, lines, start, separator)
    # Files that were joined repeat their header.
    records = [(n, cells) for n, cells in records if any(cells) and not _is_header_again(cells, header)]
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
        rows.append(Row(f"{path}, line {n}", cells + [""] * (len(header) - len(cells)), fault))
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
            yield line, list(map(_trimmed, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        fix = 'Close each quote at the end of its cell, and write a quote inside it as "".'
        raise InputError(f"{path}, line {line}: is not valid CSV ({error}). {fix}") from None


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
