"""In a table, a row is a sample and a column is a field. Columns under `extra.` are labels.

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
import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError, warn
from cosmos3.request.documents import TOML_TEXT, as_mapping, parse_json, parse_yaml
from cosmos3.request.sources import FIELDS, FLAG_NAMES, FRAMEWORK_NAMES, json_types
from cosmos3.request.table_formats import (
    LABEL,
    Table,
    TableRow,
    column_name,
    named_columns,
    read_delimited,
    read_parquet,
)
from cosmos3.request.types import MAX_CHUNKS

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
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


def table_rows(path: Path) -> list[tuple[str, Callable[[], dict[str, Any]]]]:
    """Each row's place, and a function that gives its fields, so that one bad row does not hide the next."""
    table = read_parquet(path) if path.suffix.lower() == ".parquet" else read_delimited(path)
    if not table.rows:
        raise InputError(f"{path}: has a header, but no sample. Write one on each row below it.")
    columns, numbers = named_columns(table), Numbers.of(table)
    readers = {
        index: label_reader(table, index, numbers) if name.startswith(LABEL) else partial(field_value, name, numbers)
        for index, name in columns.items()
    }
    return [(row.source, partial(_fields, table, row, columns, readers)) for row in table.rows]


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
            raise InputError(f"{row.source}: {table.header[index]} is {cell!r:.80}: {error}") from None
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
    if isinstance(numbered := fields.get("chunk_prompts"), dict):
        if not all(key.isdecimal() and 0 < int(key[:9]) <= MAX_CHUNKS for key in numbered):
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
        try:
            return _structure(name, cell)
        except InputError as error:
            raise ValueError(str(error).removeprefix("it: ")) from None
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


@functools.cache
def _types(name: str) -> frozenset[str]:
    """Empty for the parts of a field, and for the reasoner's fields: their cells are read by their looks."""
    if name.endswith("_path") or name.startswith("chunk_prompts."):
        return frozenset({"string"})
    name = (FRAMEWORK_NAMES | FLAG_NAMES).get(name, name)
    return json_types(name) if name in FIELDS else frozenset()
