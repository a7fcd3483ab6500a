"""Patch installed packages in place: all of them, or none."""

import argparse
import functools

from trainmend import inplace
from trainmend.commands import environment


def configure(parser: argparse.ArgumentParser) -> None:
    environment.add_packages(parser, changes=True)
    parser.add_argument(
        "--allow-untested",
        action="store_true",
        help="patch an untested version too, if the hooks match it exactly",
    )


def run(args: argparse.Namespace) -> int:
    plan = functools.partial(inplace.plan_apply, allow_untested=args.allow_untested)
    return environment.change(args, "apply", plan)
