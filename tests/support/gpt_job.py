"""A tiny GPT, alone and as a job of pretrain_gpt in a folder."""

import torch

from fixed_scripts.common.ranks import Ranks
from fixed_scripts.gpt import arguments, demo, loop, model, passes
from processes import ScriptJob

ROWS = 128
MODULE = ["-m", "fixed_scripts.pretrain_gpt"]
FLAGS = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 12
    --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 8 --train-iters 6
    --lr 0.003 --lr-decay-style cosine --lr-warmup-iters 1 --split 90,5,5 --eval-iters 1
"""
NO_DROPOUT = ("--attention-dropout", "0", "--hidden-dropout", "0")


def flags(folder, *extra):
    files = {"data-path": "text", "vocab-file": "vocab.json", "merge-file": "merges.txt"}
    paths = [word for flag, name in files.items() for word in (f"--{flag}", f"{folder}/{name}")]
    return [*FLAGS.split(), *paths, *map(str, extra)]


def tiny_model(**settings):
    """With weights large enough that each of them matters."""
    network = model.build(arguments.parse(flags("", *NO_DROPOUT)), ROWS, **settings)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return network


def tokens(device="cpu"):
    return torch.randint(ROWS, (3, 13), generator=torch.Generator().manual_seed(0)).to(device)


def megatron_step(network, batch):
    """Each token's loss, and the gradients of their sum, from GPTModel's own forward."""
    network.zero_grad()
    inputs = batch[:, :-1]
    positions = torch.arange(inputs.size(1), device=batch.device).expand_as(inputs)
    losses = network(inputs, positions, None, labels=batch[:, 1:].contiguous())
    losses.sum().backward()
    return losses, {name: weight.grad.clone() for name, weight in network.named_parameters()}


def assert_passes_match_megatron(network, batch, **options):
    losses, expected = megatron_step(network, batch)
    network.zero_grad(set_to_none=False)
    ours = passes.Passes(network, torch.float32, **options)
    torch.testing.assert_close(ours.backward(batch, losses.new_tensor(0.5)), losses.sum())
    torch.testing.assert_close(ours.loss(batch), losses.sum())
    actual = {name: 2 * weight.grad for name, weight in network.named_parameters()}
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


class Job(ScriptJob):
    MODULE = MODULE

    def __init__(self, folder):
        self.folder, self.saves, self.log = folder, folder / "run", folder / "log.txt"
        demo.make(folder, documents=60)

    def flags(self, *extra):
        return flags(self.folder, "--save", self.saves, *extra)

    def arguments(self, *extra):
        return arguments.parse(self.flags(*extra))

    def train(self, *extra, device="cpu"):
        loop.train(self.arguments(*extra), Ranks(torch.device(device)))
        return self.result()

    def checkpoints(self):
        return sorted(self.saves.glob("iter_*/mp_rank_00/model_optim_rng.pt"))

    def result(self):
        return torch.load(self.checkpoints()[-1], weights_only=True)["state"]
