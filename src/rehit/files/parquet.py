"""Parquet files, a batch at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

from rehit.core.errors import InputError
from rehit.core.extras import needs_extra
from rehit.files.columns import Columns
from rehit.files.rows import Row
from rehit.files.source import Source


def parquet_rows(source: Source, columns: Columns, only_wanted: bool) -> Iterator[Row]:
    with needs_extra("training", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet
    with ExitStack() as stack:
        stream: IO[bytes] = source.stream
        if not source.is_seekable:  # Parquet keeps its metadata at the end of the file
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source.stream, stream)
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            found = tuple(table.schema_arrow.names)
            if mismatch := columns.mismatch(found):
                raise InputError(f"{source.name}: {mismatch}")
            names = dict(zip(found, columns.renamed(found), strict=True))
            if only_wanted:
                names = {old: new for old, new in names.items() if new in columns}
            number = 0
            for batch in table.iter_batches(batch_size=256, columns=list(names), use_threads=False):
                source.report_progress()
                for fields in batch.rename_columns([names[old] for old in batch.schema.names]).to_pylist():
                    number += 1
                    yield Row(fields, source.name, number, "row", tuple(names))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{source.name} is a damaged Parquet file: {error}") from error
        except InputError:
            raise
        except (ValueError, OverflowError) as error:  # such as a date beyond the year 9999
            raise InputError(f"{source.name} holds a value that Python cannot represent: {error}") from error
