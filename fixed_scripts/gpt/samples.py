"""Sequences cut from shuffled documents. Sample n depends on the seed and n alone."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from fixed_scripts.common.errors import InputError
from fixed_scripts.gpt.corpus import Array, Corpus

BLEND_PERIOD = 10_000


def weighted_prefixes(words: Sequence[str]) -> list[tuple[float, str]]:
    if len(words) == 1:
        return [(1.0, words[0])]
    try:
        pairs = [(float(w), prefix) for w, prefix in zip(words[::2], words[1::2], strict=True)]
    except ValueError:
        raise InputError("--data-path takes one prefix, or WEIGHT PREFIX pairs") from None
    total = sum(weight for weight, _ in pairs)
    for weight, prefix in pairs:
        if not (0 < weight < math.inf and weight * BLEND_PERIOD >= total):
            raise InputError(
                f"--data-path: the weight of {prefix} must be at least 1/{BLEND_PERIOD} of the sum"
            )
    return [(weight / total, prefix) for weight, prefix in pairs]


def split(documents: int, shares: Sequence[float]) -> list[range]:
    """As Megatron-LM divides them, so that both validate on the same documents."""
    counts = [round(share / sum(shares) * documents) for share in shares]
    ends = [max(0, end - sum(counts) + documents) for end in itertools.accumulate(counts)]
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


class Epochs:
    """Each epoch joins the documents in a new order, cuts them up, and shuffles the pieces."""

    def __init__(self, corpus: Corpus, documents: range, length: int, seed: list[int]) -> None:
        self.corpus = corpus
        self._first = documents.start
        self._lengths = corpus.lengths[documents.start : documents.stop]
        self._length, self._seed = length, seed
        self._order = functools.lru_cache(maxsize=1)(self._shuffle)
        self.per_epoch = max(0, int(self._lengths.sum(dtype=np.int64)) - 1) // length

    def __getitem__(self, number: int) -> Array:
        """One token more than the length, for the last label."""
        epoch, position = divmod(number, self.per_epoch)
        documents, ends, pieces = self._order(epoch)
        start = int(pieces[position]) * self._length
        place = int(np.searchsorted(ends, start, side="right"))
        offset = start - int(ends[place] - self._lengths[documents[place]])
        parts, missing = [], self._length + 1
        while missing:
            parts.append(self.corpus.read(self._first + documents[place], offset, missing))
            missing, place, offset = missing - len(parts[-1]), place + 1, 0
        return np.concatenate(parts)

    def _shuffle(self, epoch: int) -> tuple[Array, Array, Array]:
        chance = np.random.default_rng([*self._seed, epoch])
        documents = chance.permutation(len(self._lengths))
        ends = self._lengths[documents].cumsum(dtype=np.int64)
        return documents, ends, chance.permutation(self.per_epoch)


class Samples:
    """A blend: each source has its share of every period, evenly spaced."""

    def __init__(self, sources: Sequence[Epochs], weights: Sequence[float]) -> None:
        self.sources = sources
        self._counts = [max(1, round(weight * BLEND_PERIOD)) for weight in weights]
        self._turns = sorted(
            ((turn + 0.5) / count, source, turn)
            for source, count in enumerate(self._counts)
            for turn in range(count)
        )

    def batch(self, first: int, size: int) -> torch.Tensor:
        rows = []
        for number in range(first, first + size):
            period, position = divmod(number, len(self._turns))
            _, source, turn = self._turns[position]
            rows.append(self.sources[source][period * self._counts[source] + turn])
        return torch.from_numpy(np.stack(rows).astype(np.int64))
