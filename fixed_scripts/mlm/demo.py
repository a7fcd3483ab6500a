"""Tiny DNA with repeats to learn, and a 4-mer vocabulary that lacks <eos>."""

import itertools
import random
from pathlib import Path

from fixed_scripts.common.errors import InputError

FOLDER = Path("mlm-demo")
TRAIN_FILE = FOLDER / "dna.fasta"
SMALL_ESM = "num_hidden_layers=2,hidden_size=32,intermediate_size=64,num_attention_heads=2"
FLAGS = [
    f"--train_file={TRAIN_FILE}",
    f"--tokenizer_name={FOLDER / 'vocab.txt'}",
    f"--output_dir={FOLDER / 'model'}",
    "--model_type=esm",
    f"--config_overrides={SMALL_ESM}",
    "--per_device_train_batch_size=16",
    "--learning_rate=5e-3",
    "--max_steps=200",
    "--logging_steps=50",
    "--do_eval",
]


def make(folder: Path = FOLDER, *, sequences: int = 400) -> None:
    chance = random.Random(0)
    kmers = ["".join(letters) for letters in itertools.product("ACGT", repeat=4)]
    motifs = chance.sample(kmers, 12)
    records = (
        f">read{n}\n{chance.choice(motifs) * chance.randint(8, 20)}" for n in range(sequences)
    )
    files = {"vocab.txt": ["<unk>", "<pad>", "<mask>", "<cls>", *kmers], TRAIN_FILE.name: records}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, lines in files.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines))
    except OSError as error:
        raise InputError(f"cannot write the demo to {folder}: {error.strerror}") from None
