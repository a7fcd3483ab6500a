"""The command line. Exit status: 0 the claims hold, 1 one failed, 2 bad input or set-up."""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from trainmend import __version__, commands, progress
from trainmend.errors import SetupError


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainmend",
        description="Minimal patches for misleading training crashes, each with its proof. "
        "Start with `trainmend explain LOG`, or `trainmend doctor --python PATH`.",
        epilog="Exit status: 0 the claims hold, 1 a claim failed, 2 bad input or set-up.",
    )
    parser.add_argument("--version", action="version", version=f"trainmend {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        if hasattr(module, "run"):  # the others hold what several commands share
            command = choices.add_parser(name, help=module.__doc__, description=module.__doc__)
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    if not (sys.argv[1:] if argv is None else argv):
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a table must not be lost to an ASCII locale
    # A signal that is being ignored, as under nohup, stays ignored.
    stopping = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in stopping:
        signal.signal(number, _stop)
    try:
        status = int(args.run(args))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (SetupError, OSError) as error:
        progress.say(f"trainmend: error: {_describe(error)}")
        return 2
    except (KeyboardInterrupt, _Stopped) as stop:
        progress.say("trainmend: interrupted; its processes are stopped and its logs are kept")
        return 128 + getattr(stop, "number", signal.SIGINT)
    finally:
        for number in stopping:
            signal.signal(number, signal.SIG_DFL)
    return status


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror and not error.filename2:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _stop(number: int, _frame: FrameType | None) -> None:
    raise _Stopped(number)
