"""A tiny corpus of made-up sentences, with tokenizer files in GPT-2's format."""

import json
import random
import string
from pathlib import Path

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from fixed_scripts.common.errors import InputError
from fixed_scripts.gpt.vocabulary import END_OF_TEXT

_WORDS = (
    ("the kernel", "a worker", "the loss", "each rank"),
    ("waits for", "outlives", "reads", "follows"),
    ("the checkpoint", "a gradient", "the last batch"),
)


def make(folder: Path, *, documents: int = 200) -> None:
    """What is there already is kept, so a demo resumes."""
    if (folder / "text.idx").exists():
        return
    # GPT-2 writes a space as Ġ.
    tokens = [*string.ascii_lowercase, ".", "Ġ", "th", END_OF_TEXT]
    ids = {token: index for index, token in enumerate(tokens)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "vocab.json").write_text(json.dumps(ids))
        (folder / "merges.txt").write_text("#version: 0.2\nt h\n")
        builder = IndexedDatasetBuilder(str(folder / "text.bin"), dtype=np.uint16)
        chance = random.Random(0)
        for _ in range(documents):
            sentences = (" ".join(map(chance.choice, _WORDS)) for _ in range(chance.randint(1, 4)))
            text = f"{'. '.join(sentences)}.".replace(" ", "Ġ").replace("th", "þ")
            pieces = [*("th" if letter == "þ" else letter for letter in text), END_OF_TEXT]
            builder.add_item(torch.tensor([ids[piece] for piece in pieces]))
            builder.end_document()
        builder.finalize(str(scratch := folder / "text.idx.part"))
        scratch.replace(folder / "text.idx")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
