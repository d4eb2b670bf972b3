"""Tables as sample files: a row is a sample, and a column is a field or a label."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError, warn
from cosmos3.request.documents import as_mapping
from cosmos3.request.tables.cells import Numbers, field_value, label_reader
from cosmos3.request.tables.columns import LABEL, Row, Table, named_columns
from cosmos3.request.tables.delimited import read_delimited
from cosmos3.request.tables.parquet import read_parquet
from cosmos3.request.types import MAX_CHUNKS

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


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
    table: Table, row: Row, columns: dict[int, str], readers: dict[int, Callable[[Any], Any]]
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
    if isinstance(numbered := fields.get("chunk_prompts"), dict):
        if not all(key.isdecimal() and 0 < int(key[:9]) <= MAX_CHUNKS for key in numbered):
            raise InputError(f"{table.source}: name the columns chunk_prompts.1, chunk_prompts.2 and so on.")
        texts = {int(key): text for key, text in numbered.items()}
        fields["chunk_prompts"] = [texts.get(number, "") for number in range(1, max(texts) + 1)]
    return fields
