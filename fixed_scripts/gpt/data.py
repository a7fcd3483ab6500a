"""From the flags to checked training, validation and test samples."""

import argparse
import logging
import math
from dataclasses import dataclass

from fixed_scripts.common.errors import InputError
from fixed_scripts.gpt import samples, vocabulary
from fixed_scripts.gpt.corpus import Corpus
from fixed_scripts.gpt.samples import Epochs, Samples

logger = logging.getLogger("training")


@dataclass(frozen=True)
class Data:
    table_rows: int
    splits: dict[str, Samples]
    """`training`, and those of `validation` and `test` that hold a sample."""
    description: str
    """Without folders, so that a run can move with its data."""


def load(args: argparse.Namespace) -> Data:
    tokens = vocabulary.size(args.vocab_file, args.merge_file)
    multiple = args.make_vocab_size_divisible_by
    table_rows = math.ceil(tokens / multiple) * multiple
    weights, prefixes = zip(*samples.weighted_prefixes(args.data_path), strict=True)
    corpora = [Corpus(prefix, table_rows) for prefix in prefixes]
    for corpus in corpora:
        if (highest := corpus.scan()) >= tokens:
            logger.warning(
                "%s has id %d, which fits the padded table but is not among the %d tokens of %s",
                *(corpus.path, highest, tokens, args.vocab_file),
            )

    splits = {}
    for part, name in enumerate(("training", "validation", "test")):
        sources = [
            Epochs(
                corpus,
                samples.split(len(corpus.lengths), args.split)[part],
                args.seq_length,
                [args.seed, part, number],
            )
            for number, corpus in enumerate(corpora)
        ]
        short = next((source.corpus.path for source in sources if not source.per_epoch), None)
        problem = f"{short}: its {name} share of --split is shorter than --seq-length + 1 tokens"
        if not short:
            splits[name] = Samples(sources, weights)
        elif name == "training":
            raise InputError(problem)
        elif args.split[part] and args.eval_iters:
            logger.warning("%s, so there is no %s loss", problem, name)

    sizes = (
        f"{len(c.lengths)} documents of {c.lengths.sum(dtype='int64')} tokens" for c in corpora
    )
    blend = (f"{weight:.4g} of {size}" for weight, size in zip(weights, sizes, strict=True))
    return Data(table_rows, splits, ", ".join(blend))
