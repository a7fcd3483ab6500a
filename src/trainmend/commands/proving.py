"""What `verify` and `bench` share: their options, and the way from cases to a report."""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

from packaging.version import Version

from trainmend import arms, cache, files, interpreters, machine, progress, results, runtime, stats
from trainmend.cases import Case
from trainmend.commands import options
from trainmend.errors import SetupError
from trainmend.project import Project
from trainmend.proof import Proof
from trainmend.results import CaseResult
from trainmend.runner import Runner


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all but the opt-in ones")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--strict", action="store_true", help="fail on `inconclusive` too")
    parser.add_argument(
        "--pairs",
        type=options.whole_number(stats.MIN_PAIRS, 1000),
        metavar="N",
        help="pairs of processes for each benchmark (default: the case's own)",
    )
    parser.add_argument(
        "--seconds",
        type=options.whole_number(1, 3600),
        metavar="N",
        help="how long each pair is measured (default: the case's own)",
    )
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="`cuda` refuses to run without a GPU (default: use one if there is one)",
    )
    options.add_python(
        parser, "whose torch to use (default: a Python on PATH with a CUDA torch, else this one)"
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the logs under DIR")
    options.add_offline(parser)


def select(project: Project, names: list[str]) -> list[Case]:
    cases = project.cases(names)
    for case in cases:
        if case.opt_in and not names:
            progress.say(f"leaving out {case.name}: it runs only when named")
    return [case for case in cases if names or not case.opt_in]


def prove(
    project: Project,
    cases: list[Case],
    args: argparse.Namespace,
    *,
    run_checks: bool = True,
    run_benchmarks: bool = True,
    jobs: int = 1,
    clean_runs: int | None = None,
    record: Path | None = None,
) -> int:
    if not cases:
        raise SetupError("there is nothing to run; `trainmend list` shows the cases")
    registry = options.registry(args)
    recorded = {case.name: results.recorded(case, project.results) for case in cases}

    # Two runs at once would slow each other's benchmarks.
    with cache.lock("measuring", "verifying or measuring"):
        base = runtime.with_torch(interpreters.choose(args.python), registry)
        hardware = machine.describe(base, "cuda" if record else args.device)
        progress.say(f"using {base.executable}: {hardware}")
        cases, left_out = _split_by_torch(cases, base.torch, named=bool(args.cases))
        # Everything is prepared first, so that a set-up error comes before any long run.
        prepared = [(case, *arms.prepare(case, base, registry)) for case in cases]
        if not args.cases:
            left_out |= {
                case.name: "runs only when named" for case in project.cases() if case.opt_in
            }
        logs = _new_log_folder(args.logs or cache.root() / "logs")
        progress.say(f"logs: {logs}")

        proof = Proof(
            hardware,
            Runner(logs, jobs),
            run_checks,
            run_benchmarks,
            clean_runs,
            args.pairs,
            args.seconds,
        )
        found: list[CaseResult] = []
        for result in proof.prove_all(prepared):
            found.append(result)
            if record and result.holds(strict=args.strict):
                progress.say(f"recorded {results.record(result, record)}")
            elif record:
                progress.say(f"{result.case} does not hold, so its recorded result is unchanged")

    holds = all(result.holds(strict=args.strict) for result in found)
    report = {
        "format": results.FORMAT,
        "holds": holds,
        "logs": str(logs),
        "left_out": left_out,
        "cases": [
            result.to_json() | {"recorded": (old := recorded[result.case]) and old.to_json()}
            for result in found
        ],
    }
    files.write_bytes(logs / "results.json", json.dumps(report, indent=1).encode())
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        from trainmend import table

        table.show_results(found, recorded, logs)
        for name, reason in left_out.items():
            print(f"Not run: {name} {reason}")
        print(_summary(found, holds))
    return 0 if holds else 1


def _split_by_torch(
    cases: list[Case], torch: str, *, named: bool
) -> tuple[list[Case], dict[str, str]]:
    """An old torch should not keep its user from the cases that it can run."""
    release = Version(Version(torch).base_version)  # container builds are pre-releases
    left_out = {
        case.name: f"needs torch {case.oldest_torch} or later, not {torch}; see --python"
        for case in cases
        if release < Version(case.oldest_torch)
    }
    if left_out and (named or len(left_out) == len(cases)):
        raise SetupError("; ".join(f"{name} {reason}" for name, reason in left_out.items()))
    return [case for case in cases if case.name not in left_out], left_out


def _new_log_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent.resolve(), prefix=time.strftime("%Y%m%d-%H%M%S-")))


def _summary(found: list[CaseResult], holds: bool) -> str:
    counts = Counter(row.verdict for result in found for row in result.rows)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    if set(counts) == {results.NEEDS_GPU}:
        return f"Nothing was run: {tally}"
    return f"{'OK' if holds else 'FAILED'}: {tally}"
