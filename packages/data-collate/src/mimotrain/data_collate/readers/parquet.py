"""Reads the rows of Parquet files as records."""

from pathlib import Path

from ..settings import DataError
from .base import ROWS_AT_ONCE, ReadOptions, RecordReader, Records


class ParquetReader(RecordReader):
    """Parquet tables. Embedded media stay undecoded."""

    title = "Parquet"
    suffixes = (".parquet", ".pq")

    def records(self, path: Path, options: ReadOptions) -> Records:
        import pyarrow
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
                batches = file.iter_batches(ROWS_AT_ONCE, use_threads=False)
                for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                    yield f"row {number}", row
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise DataError(f"{path} cannot be read as Parquet: {error}") from error
