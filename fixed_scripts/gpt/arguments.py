"""Megatron-LM's flags, with its defaults. Any other flag is refused by name."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fixed_scripts.common import flags

DEMO_FOLDER = Path("gpt-demo")
_DEMO = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 "
    "--max-position-embeddings 32 --micro-batch-size 4 --global-batch-size 16 --train-iters 100 "
    "--lr 0.003 --lr-decay-style cosine --lr-warmup-fraction 0.05 --split 90,5,5 --eval-iters 2 "
    "--eval-interval 50 --log-interval 20 --save-interval 50 "
    "--data-path {0}/text --vocab-file {0}/vocab.json --merge-file {0}/merges.txt --save {0}/run"
)
_REQUIRED = object()


def _split(text: str) -> list[float]:
    shares = [_AMOUNT(part) for part in re.split("[,/]", text)]
    if len(shares) > 3 or not shares[0]:
        raise argparse.ArgumentTypeError(f"must be up to three shares, as 969,30,1, not {text!r}")
    return [*shares, 0.0, 0.0][:3]


_COUNT, _WHOLE = flags.number(int, 1), flags.number(int, 0)
_AMOUNT, _SCALE = flags.number(float, 0), flags.number(float, 1e-9)
_FRACTION = flags.number(float, 0, 0.9999999)
_VALUES: dict[str, tuple[Callable[[str], Any], Any]] = {
    "num-layers": (_COUNT, _REQUIRED),
    "hidden-size": (_COUNT, _REQUIRED),
    "ffn-hidden-size": (_COUNT, None),
    "num-attention-heads": (_COUNT, _REQUIRED),
    "seq-length": (_COUNT, _REQUIRED),
    "max-position-embeddings": (_COUNT, _REQUIRED),
    "make-vocab-size-divisible-by": (_COUNT, 128),
    "layernorm-epsilon": (_AMOUNT, 1e-5),
    "init-method-std": (_AMOUNT, 0.02),
    "attention-dropout": (_FRACTION, 0.1),
    "hidden-dropout": (_FRACTION, 0.1),
    "micro-batch-size": (_COUNT, _REQUIRED),
    "global-batch-size": (_COUNT, None),
    "train-iters": (_COUNT, _REQUIRED),
    "lr": (_AMOUNT, _REQUIRED),
    "min-lr": (_AMOUNT, 0.0),
    "lr-decay-iters": (_COUNT, None),
    "lr-warmup-fraction": (_FRACTION, None),
    "lr-warmup-iters": (_WHOLE, 0),
    "weight-decay": (_AMOUNT, 0.01),
    "adam-beta1": (_FRACTION, 0.9),
    "adam-beta2": (_FRACTION, 0.999),
    "adam-eps": (_AMOUNT, 1e-8),
    "clip-grad": (_AMOUNT, 1.0),
    "initial-loss-scale": (_SCALE, 2.0**32),
    "min-loss-scale": (_SCALE, 1.0),
    "loss-scale-window": (flags.number(float, 1), 1000),
    "hysteresis": (_COUNT, 2),
    "seed": (flags.number(int, 0, 2**32 - 1), 1234),
    "split": (_split, "969,30,1"),
    "vocab-file": (Path, _REQUIRED),
    "merge-file": (Path, _REQUIRED),
    "save": (Path, None),
    "load": (Path, None),
    "save-interval": (_COUNT, None),
    "log-interval": (_COUNT, 100),
    "eval-interval": (_WHOLE, 1000),
    "eval-iters": (_WHOLE, 100),
}
# With these values, they ask for what the script does anyway.
_WITHOUT_EFFECT = {
    "DDP-impl": ["local", "torch"],
    "data-impl": ["mmap", "infer"],
    "distributed-backend": ["nccl", "gloo"],
    "tokenizer-type": ["GPT2BPETokenizer"],
    "tensor-model-parallel-size": ["1"],
    "pipeline-model-parallel-size": ["1"],
}


def _parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m fixed_scripts.pretrain_gpt",
        usage="%(prog)s (--demo | FLAG ...)",
        description=description,
        allow_abbrev=False,
    )
    add = parser.add_argument
    for name, (kind, default) in _VALUES.items():
        note = "required" if default is _REQUIRED else default and "default: %(default)s"
        add(f"--{name}", type=kind, default=default, metavar="X", help=note or None)
    add("--data-path", nargs="+", default=_REQUIRED, help="PREFIX, or WEIGHT PREFIX pairs")
    styles = ["constant", "linear", "cosine", "inverse-square-root"]
    add("--lr-decay-style", choices=styles, default="linear")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--fp16", action="store_true")
    precision.add_argument("--bf16", action="store_true")
    add("--use-flash-attn", action="store_true", help="FlashAttention, even where cuDNN's exists")
    add("--recompute-activations", action="store_true", help="keep only each layer's input")
    for name, choices in _WITHOUT_EFFECT.items():
        add(f"--{name}", choices=choices, help="has no effect")
    add("--no-async-tensor-model-parallel-allreduce", action="store_true", help="has no effect")
    add("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    flags.add(parser)
    return parser


def parse(argv: Sequence[str] | None, description: str | None = None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    if "--demo" in words:
        words = _DEMO.format(DEMO_FOLDER).split() + words
    parser = _parser(description)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")] or unknown
        parser.error(f"not supported: {' '.join(names)}")
    if missing := [flag_of(name) for name, value in vars(args).items() if value is _REQUIRED]:
        parser.error(f"missing: {' '.join(missing)}")

    args.ffn_hidden_size = args.ffn_hidden_size or 4 * args.hidden_size
    args.lr_decay_iters = args.lr_decay_iters or args.train_iters
    for is_wrong, problem in [
        (
            args.hidden_size % args.num_attention_heads,
            "--num-attention-heads must divide --hidden-size",
        ),
        (
            args.seq_length > args.max_position_embeddings,
            "--seq-length is above --max-position-embeddings",
        ),
        (args.min_lr > args.lr, "--min-lr is above --lr"),
        (
            args.min_loss_scale > args.initial_loss_scale,
            "--min-loss-scale is above --initial-loss-scale",
        ),
        (
            args.lr_warmup_iters >= args.lr_decay_iters,
            "--lr-warmup-iters must be below --lr-decay-iters",
        ),
        (
            args.lr_warmup_iters and args.lr_warmup_fraction,
            "give --lr-warmup-iters or --lr-warmup-fraction, not both",
        ),
    ]:
        if is_wrong:
            parser.error(problem)
    return args


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
