"""One `.bin` and `.idx` pair. No id leaves it without being checked against the table."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from fixed_scripts.common.errors import InputError

SCANNED_TOKENS = 2**28

Array = np.typing.NDArray[Any]


class _Dataset(IndexedDataset):  # type: ignore[misc]
    def __del__(self) -> None:
        """megatron-core's own prints a traceback if the index could not be read."""


class Corpus:
    def __init__(self, prefix: str, table_rows: int) -> None:
        if prefix.endswith((".bin", ".idx")) and not Path(f"{prefix}.idx").exists():
            prefix = prefix[:-4]  # as the shell completes it
        self.path, index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self._table_rows = table_rows
        try:
            index_path.stat()
            size = self.path.stat().st_size
            index = _Dataset(prefix).index
        except OSError as error:
            raise InputError(f"{error.filename} (--data-path): {error.strerror}") from None
        except (AssertionError, KeyError, OverflowError, ValueError, struct.error) as error:
            raise InputError(f"{prefix}.bin and .idx are no indexed dataset: {error}") from None

        dtype = np.dtype(index.dtype)
        if dtype.kind not in "iu":
            raise InputError(f"{index_path}: holds {dtype}, not token ids")
        # Copies: megatron-core unmaps the file when its reader goes.
        self.lengths: Array = index.sequence_lengths.copy()
        self._starts: Array = index.sequence_pointers // dtype.itemsize
        ends = self._starts + self.lengths
        if not len(ends) or self.lengths.min() < 0 or self._starts.min() < 0:
            raise InputError(f"{index_path}: lists no documents, or is damaged")
        if (expected := int(ends.max()) * dtype.itemsize) != size:
            raise InputError(
                f"{self.path} has {size} bytes, and {index_path.name} describes {expected}: "
                "one is cut short, or they do not belong together"
            )
        self._tokens: Array = np.asarray(np.memmap(self.path, dtype, mode="r"))

    def scan(self) -> int:
        """The highest id near the start, where a wrong tokenizer shows. The rest waits its turn."""
        return int(self._checked(0, SCANNED_TOKENS).max())

    def read(self, document: int, offset: int, most: int) -> Array:
        count = min(most, int(self.lengths[document]) - offset)
        return self._checked(int(self._starts[document]) + offset, count)

    def _checked(self, start: int, count: int) -> Array:
        tokens = self._tokens[start : start + count]
        if len(tokens) and not 0 <= int(tokens.min()) <= int(tokens.max()) < self._table_rows:
            first = start + int(np.argmax((tokens < 0) | (tokens >= self._table_rows)))
            document = int(np.searchsorted(self._starts, first, side="right")) - 1
            raise InputError(
                f"{self.path}: document {document}, position {first - self._starts[document]} has "
                f"token id {self._tokens[first]}, and the table has {self._table_rows} rows. Pass "
                "the --vocab-file and --merge-file that this data was made with."
            )
        return tokens
