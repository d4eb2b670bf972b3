"""Parquet, whose cells have types."""

import math
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from cosmos3.errors import InputError
from cosmos3.request.documents import MAX_BYTES, MAX_VALUES
from cosmos3.request.tables.columns import Row, Table


def read_parquet(path: Path) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"{path}: Parquet needs pyarrow. Install the extra `parquet`.") from None

    try:
        file = pq.ParquetFile(pa.OSFile(str(path)))  # Given a name, pyarrow would take a URL for another file system.
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        too_large = InputError(f"{path}: expands past {MAX_VALUES:,} rows or {MAX_BYTES // 2**20} MiB. Split it.")
        if file.metadata.num_rows > MAX_VALUES or max(size, 8 * sum(chunk.num_values for chunk in chunks)) > MAX_BYTES:
            raise too_large
        records: list[tuple[Any, ...]] = []
        header, read = file.schema_arrow.names, 0
        for batch in file.iter_batches(min(MAX_BYTES // max(size, 1), 4096)):  # Every row may repeat one long text.
            if (read := read + batch.nbytes) > MAX_BYTES:
                raise too_large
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
    rows = [Row(f"{path}, row {n}", cells) for n, cells in enumerate(records, 1) if any(c is not None for c in cells)]
    return Table(str(path), [heading.strip() for heading in header], rows)


def _cell(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else to_jsonable_python(value)
