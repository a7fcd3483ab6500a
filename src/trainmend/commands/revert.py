"""Undo `apply`, byte for byte."""

import argparse
import functools

from trainmend import inplace
from trainmend.commands import environment


def configure(parser: argparse.ArgumentParser) -> None:
    environment.add_packages(parser, changes=True)


def run(args: argparse.Namespace) -> int:
    plan = functools.partial(inplace.plan_revert, named=bool(args.packages))
    return environment.change(args, "revert", plan)
