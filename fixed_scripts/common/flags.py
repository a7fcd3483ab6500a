"""The flags that every script adds to its original's."""

import argparse
import math

from fixed_scripts.common.recovery import DEFAULT_INTERVAL


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint_seconds",
        "--checkpoint-seconds",
        type=_seconds,
        default=DEFAULT_INTERVAL,
        metavar="S",
        help="also save whenever this much time has passed (default: %(default)g)",
    )
    parser.add_argument(
        "--demo",
        action="store_true",
        help="make tiny data under the current folder and train on it",
    )


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise argparse.ArgumentTypeError(f"must be a number of seconds, not {text!r}")
    return seconds
