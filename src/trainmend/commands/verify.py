"""Run each case's reproducers and benchmarks, original against patched."""

import argparse
from pathlib import Path

from trainmend import runner
from trainmend.commands import options, proving
from trainmend.errors import SetupError
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    proving.configure(parser)
    parser.add_argument("--no-bench", action="store_true", help="run the reproducers only")
    parser.add_argument(
        "--runs",
        type=options.whole_number(1, 10_000),
        metavar="N",
        help="runs of each patched reproducer (default: 1, or 29 for a race)",
    )
    parser.add_argument(
        "--jobs",
        type=options.whole_number(1, 256),
        default=runner.most_processes(),
        metavar="N",
        help="reproducers to run at once (default: %(default)s, by this machine's cores)",
    )
    parser.add_argument(
        "--record",
        type=Path,
        metavar="DIR",
        help="write each case that holds to DIR/CASE.json, as in bench/results; needs a GPU",
    )


def run(args: argparse.Namespace) -> int:
    if args.record and (args.no_bench or args.device == "cpu"):
        raise SetupError("--record keeps whole GPU results; drop --no-bench and --device cpu")
    project = Project.find()
    return proving.prove(
        project,
        proving.select(project, args.cases),
        args,
        run_benchmarks=not args.no_bench,
        jobs=args.jobs,
        clean_runs=args.runs,
        record=args.record,
    )
