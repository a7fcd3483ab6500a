"""Prints a loss curve on your data: `curve.py megatron FLAG…` or `curve.py script FLAG…`.

It takes pretrain_gpt's flags. `megatron` is the installed GPTModel's own forward and backward.
"""

import statistics
import sys

import torch
import workload

from fixed_scripts.gpt import arguments, data

name, *flags = sys.argv[1:] or [""]
if name not in ("megatron", "script"):
    raise SystemExit(__doc__)
args = arguments.parse(flags)
args.global_batch_size = batch = args.global_batch_size or args.micro_batch_size
corpus = data.load(args)
trainer = workload.trainer(name, args, corpus.table_rows, torch.device("cuda"))
losses = []
for step in range(args.train_iters):
    losses.append(trainer.take_step(corpus.splits["training"].batch(step * batch, batch)))
    if len(losses) == args.log_interval:
        print(f"{name}, seed {args.seed}, iteration {step + 1}: {statistics.fmean(losses):.4f}")
        losses = []
