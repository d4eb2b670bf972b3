"""A table is a `.csv` or `.tsv` file or, with the extra `parquet`, a `.parquet` file.

The separator is the comma, semicolon, tab or `|` that yields the most known headings. Under a single heading there is
none. The header lies in the first 30 lines, in any letter case, and may have spaces for underscores. A dot names a part
of a field, as in `edge.weight`. A title above the header and comments that start with `# ` are skipped with a warning.
Empty rows, repeated headers and pandas' row numbers are skipped too.

A table may have 256 MiB, also once unpacked, with 1,000,000 lines and 1,000 columns. A CSV may have 20,000,000 cells,
each of 131,072 characters.

In a table, a row is a sample and a column is a field. Columns under `extra.` are labels.

An empty cell leaves its field unset. A field's own type says how to read its cell, so a prompt such as `1,5` stays
text.

- Text is trimmed. `NA`, `n/a`, `null`, `None` and `-` count as empty, except as a name or a text label.
- Numbers may be written as `6.5`, `6,5`, `1 234` or `40%`. `1,234` is read by its field's type, and then by the table's
  other numbers. If neither tells, it is an error.
- Lists and mappings are written as in JSON or YAML, such as `[400, 1000]`, or as pandas writes them, such as
  `(400, 1000)`.
- A column of labels holds numbers, or true and false, if every cell does. Otherwise it is text, as are codes such as
  `007`. Parquet keeps its own types.

A formula's error such as `#REF!`, a row of totals, and a seed that a spreadsheet rounded to `1.23E+11` are errors that
name their line.
"""

import ast
import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from cosmos3.errors import InputError, suggest, warn
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.documents import MAX_BYTES, MAX_VALUES, TOML_TEXT, as_mapping, parse_json, parse_yaml, read_text
from cosmos3.request.migrations import STEP_CACHE
from cosmos3.request.sources import FIELDS, FLAG_NAMES, FRAMEWORK_NAMES, REFUSED, WITHOUT_EFFECT, json_types
from cosmos3.request.text import is_reasoning
from cosmos3.request.types import MAX_CHUNKS

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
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
MISSING = ("na", "n/a", "nan", "null", "none", "<na>", "\\n", "-", "\u2013", "\u2014")  # Typed, or by R, pandas or SQL.
FORMULA_ERROR = re.compile(r"#(N/A|NV|(REF|VALUE|NUM|NULL|SPILL|DIV/0|WERT|BEZUG|ERROR)!|NAME\?|#+)")
TRUTH = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"), True)
TRUTH |= dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), False)
NUMBER = re.compile(
    r"(?P<sign>[-+\u2212]?)"
    r"(?P<whole>[1-9]\d{0,2}(?P<group>[.,'\u2019\s])\d{3}(?:(?P=group)\d{3}){0,7}|\d{0,40})"
    r"(?:(?!(?P=group))(?P<mark>[.,])(?P<decimals>\d{1,40}))?(?P<exponent>[eE][-+]?\d{1,2})?\s?(?P<percent>%?)"
)
EITHER = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?P<sign>[.,])\d{3}")  # 1,234: decimals, or thousands.
SAFE_INTEGER = 2**53
MAX_PYTHON_CHARACTERS = 2**17  # A CSV cell's limit. Python's parser takes much memory.
PYTHON_VALUE = re.compile(r"\b(None|nan|inf)\b|<NA>|\(|[\d.]\s+-?\d|_\s+_")  # Outside of quotes. The last two: NumPy.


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


def table_rows(path: Path) -> list[tuple[str, Callable[[], dict[str, Any]]]]:
    """Each row's place, and a function that gives its fields, so that one bad row does not hide the next."""
    table = read_parquet(path) if path.suffix.lower() == ".parquet" else read_delimited(path)
    if not table.rows:
        raise InputError(f"{path}: has a header, but no sample. Write one on each row below it.")
    columns = named_columns(table)
    numbers = Numbers.of(table)
    readers = {
        index: label_reader(table, index, numbers) if name.startswith(LABEL) else partial(field_value, name, numbers)
        for index, name in columns.items()
    }
    return [(row.source, partial(_fields, table, row, columns, readers)) for row in table.rows]


# From a file to its cells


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
        elif separator == "," and ", " not in lines[start] and ", " in lines[n - 1]:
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
    reader = _reader(lines[start:], delimiter=separator)
    line = start + 1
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
        if rest[:1].isalpha() and f"{cell}, {rest}" in line and column_name(heading).endswith("prompt"):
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


# From cells to fields


def _fields(
    table: Table, row: TableRow, columns: dict[int, str], readers: dict[int, Callable[[Any], Any]]
) -> dict[str, Any]:
    if row.fault:
        raise InputError(f"{row.source}: {row.fault}")
    fields: dict[str, Any] = {}
    for index, name in sorted(columns.items(), key=lambda column: column[1]):  # So `edge` precedes `edge.weight`.
        try:
            value = None if (cell := row.cells[index]) in ("", None) else readers[index](cell)
        except ValueError as error:
            problem = str(error).removeprefix("it: ")
            raise InputError(f"{row.source}: {table.header[index]} is {cell!r:.80}: {problem}") from None
        if value is None and cell and name.endswith("prompt"):
            warn(f"{row.source}: {name} is only {cell!r}, which is read as an empty cell.")
        if value is not None:
            *parents, leaf = name.split(".", 1 if name.startswith(LABEL) else -1)
            target = fields
            for parent in parents:
                if target.setdefault(parent, {}) is True:  # A hint that is switched on, beside its settings.
                    target[parent] = {}
                target = as_mapping(target[parent], f"{row.source}: {parent}")
            target[leaf] = value
    if not fields:
        warn(f"{row.source}: sets no field, so it is a sample with only the defaults. If it is none, delete it.")
    if isinstance(numbered := fields.get("chunk_prompts"), dict) and numbered:
        if not all(key.isdecimal() and len(key) < 10 and 0 < int(key) <= MAX_CHUNKS for key in numbered):
            raise InputError(f"{table.source}: name the columns chunk_prompts.1, chunk_prompts.2 and so on.")
        texts = {int(key): text for key, text in numbered.items()}
        fields["chunk_prompts"] = [texts.get(number, "") for number in range(1, max(texts) + 1)]
    return fields


@dataclass(frozen=True)
class Numbers:
    decimal_mark: str | None  # As far as the table shows it.

    @classmethod
    def of(cls, table: Table) -> "Numbers":
        names = map(column_name, table.header)
        numeric = [i for i, name in enumerate(names) if name.startswith(LABEL) or "number" in _types(name)]
        cells = {cell for row in table.rows for i in numeric if isinstance(cell := row.cells[i], str)}
        marks = {match["mark"] for cell in cells if (match := NUMBER.fullmatch(cell)) and match["mark"]}
        if not marks and table.separator != ";":
            return cls("." if table.separator in (",", None) or not any("," in cell for cell in cells) else None)
        return cls(marks.pop() if len(marks) == 1 else None)

    def read(self, text: str, kind: str | None = None) -> int | float | None:
        """None if it is no number. `kind` is "integer" or "number", if the field says."""
        if not (match := NUMBER.fullmatch(text)) or not (match["whole"] or match["decimals"]):
            return None
        whole, decimals = re.sub(r"\D", "", match["whole"]), match["decimals"] or ""
        if (either := EITHER.fullmatch(text)) and self._is_decimal(either["sign"], text, kind):
            whole, decimals = whole[:-3], whole[-3:]
        if kind == "integer" and decimals and match["exponent"]:
            raise ValueError("a spreadsheet has rounded it. Format the column as text, and enter it again.")
        number = Decimal(f"{'-' * (match['sign'] not in '+')}{whole or 0}.{decimals}{match['exponent'] or ''}")
        number = number / 100 if match["percent"] else number
        is_whole = number == int(number) and (kind == "integer" or not (decimals or match["exponent"]))
        return int(number) if is_whole else float(number)

    def _is_decimal(self, sign: str, text: str, kind: str | None) -> bool:
        if kind == "number":  # No such field goes past a thousand.
            return True
        if self.decimal_mark is not None:
            return sign == self.decimal_mark
        if kind == "integer" and not text.endswith("000"):
            return False
        plain = f"{text.replace(sign, '')}, or {text.replace(sign, '.')}0"
        raise ValueError(f"{sign!r} could mark thousands or decimals. Write {plain}.")


def field_value(name: str, numbers: Numbers, cell: Any) -> Any:
    """None leaves the field unset. What this cannot read is left for the schema to refuse."""
    if isinstance(cell, float) and cell.is_integer():  # pandas stores a column of whole numbers with gaps so.
        cell = int(cell) if abs(cell) < SAFE_INTEGER else f"{cell:e}"
    if not isinstance(cell, str):
        return cell
    if FORMULA_ERROR.fullmatch(cell):
        raise ValueError("that is a formula's error. Mend the cell, or empty it.")
    types = _types(name)
    if cell.lower() in MISSING and name not in ("name", "negative_metadata_mode"):
        return None
    if "string" in types:
        if "prompt" in name and cell.startswith("{'"):  # A caption that was meant to be JSON.
            _warn_of_python(name, cell)
        return re.sub(r"[.,]0+\Z", "", cell) if name in ("resolution", "image_size") else cell
    if cell.lower() in TRUTH:
        return TRUTH[cell.lower()]
    if types & {"array", "object"} or cell.startswith(("[", "{", "(")):
        return _structure(name, cell)
    number = numbers.read(cell.removeprefix("'"), "integer" if "integer" in types else "number")
    return cell if number is None else number


def _structure(name: str, cell: str) -> Any:
    """A list or a mapping, in JSON, in YAML, or as Python prints it, which is how pandas writes one."""
    if (as_json := _python_as_json(cell)) is not None:
        return parse_json(as_json, "it")
    if PYTHON_VALUE.search(TOML_TEXT.sub("_", cell)):
        _warn_of_python(name, cell)
    return (parse_json if name == "chunk_prompts" else parse_yaml)(cell, "it")  # YAML would split at commas.


def _python_as_json(cell: str) -> str | None:
    """Only if Python would print the value so. It would also read NumPy's `['a' 'b']`, but as one text."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(cell[:MAX_PYTHON_CHARACTERS])
        if repr(value).replace(" ", "") == cell.replace(" ", ""):
            return json.dumps(value)
    return None


def _warn_of_python(name: str, cell: str) -> None:
    warn(f"The table's {name} {cell!r:.80} looks like a value of Python, and may be misread. Write it as JSON.")


def label_reader(table: Table, index: int, numbers: Numbers) -> Callable[[Any], Any]:
    """A column of labels has one type: true or false, or numbers, if every cell is; else text, exactly as written."""
    if table.separator is None:
        return lambda cell: cell
    cells = {row.cells[index] for row in table.rows if not row.fault} - {""}
    cells = {cell for cell in cells if cell.lower() not in MISSING} or cells
    if all(cell.lower() in TRUTH for cell in cells):
        return lambda cell: TRUTH.get(cell.lower())
    if _are_quantities(cells):
        return numbers.read
    return lambda cell: cell


def _are_quantities(cells: set[str]) -> bool:
    """Codes only look like numbers: 007, +4930123, 12E3, versions 1.9 and 1.10, and ids that a float would round."""
    matches = [match for cell in cells if (match := NUMBER.fullmatch(cell)) and (match["whole"] or match["decimals"])]
    if len(matches) < len(cells) or any(re.match(r"0\d|\+|\d+[eE]\d|\d{16}|.*%", cell) for cell in cells):
        return False
    decimals = {match["decimals"] for match in matches if match["decimals"]}
    return len(set(map(len, decimals))) < 2 or not any(len(digits) > 1 and digits[-1] == "0" for digits in decimals)


@cache
def _types(name: str) -> frozenset[str]:
    """Empty for the parts of a field, and for the reasoner's fields: their cells are read by their looks."""
    if name.endswith("_path") or name.startswith("chunk_prompts."):
        return frozenset({"string"})
    name = (FRAMEWORK_NAMES | FLAG_NAMES).get(name, name)
    return json_types(name) if name in FIELDS else frozenset()
