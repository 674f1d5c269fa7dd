"""Reads Megatron's .bin/.idx pairs in place, through megatron-core."""

import bisect
import struct
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..settings import DataError
from .base import Reader

_TOKENS_CHECKED_AT_START = 1 << 16


class MegatronReader(Reader):
    """Text that Megatron's `preprocess_data.py` has tokenized. A pair goes by the path of its .idx."""

    title = "Megatron"
    suffixes = (".idx",)

    def files_read(self, path: Path) -> list[Path]:
        return [path, path.with_suffix(".bin")]


class TokenFile:
    """Gives slices of a pair's documents, joined into one sequence of tokens. It pickles as its path."""

    def __init__(self, idx_path: str, tokenizer_size: int) -> None:
        self._path, self._tokenizer_size = Path(idx_path), tokenizer_size

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return TokenFile, (str(self._path), self._tokenizer_size)

    def __getitem__(self, span: slice) -> NDArray[np.int32]:
        """Returns these tokens. Raises DataError if one is not in the tokenizer."""
        tokens = self._read(span.start, span.stop - span.start)
        if len(outside := np.flatnonzero((tokens < 0) | (tokens >= self._tokenizer_size))):
            index = self._dataset.index
            sequence = bisect.bisect_right(index.sequence_pointers, (span.start + outside[0]) * int(index.dtype_size))
            raise DataError(
                f"{self._path.with_suffix('.bin')}, sequence {sequence}: token id {tokens[outside[0]]} is not among "
                f"the tokenizer's {self._tokenizer_size:,}. Set tokenizer to the one that wrote this file."
            )
        return tokens.astype(np.int32)

    def check(self) -> int:
        """Returns the number of tokens. Raises DataError if the sizes disagree, or the first ids are out of range."""
        lengths, data = self._dataset.sequence_lengths, self._path.with_suffix(".bin")
        count = int(lengths.sum(dtype=np.int64))
        if (size := data.stat().st_size) != (expected := count * int(self._dataset.index.dtype_size)):
            raise DataError(f"{data} has {size:,} bytes, but {self._path.name} describes {expected:,}.")
        if count:  # Another tokenizer's file mostly shows at once, and no step should be spent on it.
            self[0 : min(count, _TOKENS_CHECKED_AT_START)]
        return count

    def _read(self, start: int, count: int) -> NDArray:
        index = self._dataset.index
        return self._dataset.bin_reader.read(index.dtype, count, start * int(index.dtype_size))

    @cached_property
    def _dataset(self) -> Any:
        if not self._path.with_suffix(".bin").is_file():
            raise DataError(f"{self._path} has no {self._path.stem}.bin beside it.")
        with warnings.catch_warnings(action="ignore"):  # About absent kernels, which reading does not need.
            from megatron.core.datasets.indexed_dataset import IndexedDataset
        try:
            return IndexedDataset(str(self._path.with_suffix("")))
        except (AssertionError, OSError, ValueError, struct.error) as error:
            raise DataError(f"{self._path} cannot be read as a Megatron index: {error}") from error
