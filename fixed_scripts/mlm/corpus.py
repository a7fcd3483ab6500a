"""A file's examples, tokenized once and kept on disk, so that memory does not grow with it."""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fixed_scripts.common.errors import InputError
from fixed_scripts.common.progress import LOG_SECONDS
from fixed_scripts.mlm import tokenizing
from fixed_scripts.mlm.tokenizing import Reading, Tally
from fixed_scripts.mlm.vocabulary import Vocabulary

FORMAT = 1
HIGH_UNKNOWN_SHARE = 0.05

logger = logging.getLogger("training")


@dataclass(frozen=True)
class Corpus:
    """`ids.bin` holds the examples end to end, and `offsets.bin` their bounds as int64."""

    folder: Path
    dtype: str
    count: int
    digest: str

    def describe(self) -> str:
        return f"{self.count} examples, whose tokens hash to {self.digest}"

    def read(self, indices: list[int]) -> list[NDArray[np.int64]]:
        """Not mapped: mapped pages count towards the process's memory."""
        with self._open("ids.bin") as file:
            spans = (os.pread(file, end - start, start) for start, end in self.bounds(indices))
            return [np.frombuffer(span, self.dtype).astype(np.int64) for span in spans]

    def bounds(self, indices: list[int]) -> list[list[int]]:
        with self._open("offsets.bin") as file:
            return [np.frombuffer(os.pread(file, 16, 8 * i), "<i8").tolist() for i in indices]

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[int]:
        with (self.folder / name).open("rb", buffering=0) as file:
            yield file.fileno()


def prepare(
    path: Path, folder: Path, vocabulary: Vocabulary, reading: Reading, *, workers: int = 0
) -> Corpus:
    """Uses what `folder` holds if that came from the same file, tokenizer and settings."""
    try:
        stat = path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    source = {
        "format": FORMAT,
        "file": [str(path.resolve()), stat.st_size, stat.st_mtime_ns],
        "tokenizer": vocabulary.digest(),
        "reading": asdict(reading),
    }
    dtype = "<u2" if vocabulary.rows <= 2**16 else "<u4"
    if not (index := _cached(folder, source)):
        logger.info("tokenizing %s", path)
        tally = Tally()
        examples = tokenizing.examples(path, vocabulary, reading, tally, workers=workers)
        # Nothing could be masked in an example of unknown tokens, and its loss would be NaN.
        useful = (np.array(ids, dtype) for ids in examples if not vocabulary.special[ids].all())
        try:
            index = _write(folder, useful) | {"source": source, "tally": asdict(tally)}
            (folder / "index.json").write_text(json.dumps(index))
        except OSError as error:
            raise InputError(f"cannot write the tokens to {folder}: {error.strerror}") from None
    corpus = Corpus(folder, dtype, index["count"], index["digest"])
    _report(path, corpus, Tally(**index["tally"]))
    return corpus


def _cached(folder: Path, source: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        index: dict[str, Any] = json.loads((folder / "index.json").read_text())
        if index["source"] == source and index["sizes"] == _sizes(folder):
            return index
    return {}


def _sizes(folder: Path) -> list[int]:
    return [(folder / name).stat().st_size for name in ("ids.bin", "offsets.bin")]


def _write(folder: Path, examples: Iterator[NDArray[Any]]) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "index.json").unlink(missing_ok=True)
    digest, count, end, shown = hashlib.sha256(), 0, 0, time.monotonic()
    with (folder / "ids.bin").open("wb") as ids, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(8))
        for count, example in enumerate(examples, 1):
            end += ids.write(content := example.tobytes())
            offsets.write(bound := end.to_bytes(8, "little"))
            digest.update(content + bound)
            if time.monotonic() - shown > LOG_SECONDS:
                shown = time.monotonic()
                logger.info("%d examples so far", count)
        for file in (ids, offsets):
            file.flush()
            os.fsync(file.fileno())
    return {"count": count, "digest": digest.hexdigest()[:16], "sizes": _sizes(folder)}


def _report(path: Path, corpus: Corpus, tally: Tally) -> None:
    if not tally.tokens:
        raise InputError(f"{path}: no sequence or text in it")
    share = tally.unknown / tally.tokens
    problem = (
        f"{path}: {share:.1%} of the tokens are unknown to the tokenizer, most of all at "
        f"{tally.worst}. Check that it is made for this alphabet; if it needs spaces between "
        "residues or k-mers, pass --kmer."
    )
    if not corpus.count:
        raise InputError(problem if share else f"{path}: it holds special tokens only")
    logger.info("%s: %s", path, corpus.describe())
    if share >= HIGH_UNKNOWN_SHARE:
        logger.warning("%s", problem)
