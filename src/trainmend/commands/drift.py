"""Try each series on its package's newest release: does it apply, and is it still needed?"""

import argparse
import itertools
import json
import os
import time
from dataclasses import asdict

from trainmend import cache, drifting, interpreters, runner, runtime
from trainmend.commands import options
from trainmend.drifting import NOT_RUN, Drift, Need
from trainmend.project import Project

FORMAT = 1
_NEEDED = {True: "still needed", False: "no longer needed", None: "not known whether it is needed"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PKG", help="default: all")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")
    parser.add_argument(
        "--no-run", action="store_true", help="only try the series, and run no reproducer"
    )
    options.add_python(parser, "whose torch to use, as for `verify`")
    options.add_offline(parser)


def run(args: argparse.Namespace) -> int:
    project, registry = Project.find(), options.registry(args)
    tried = [drifting.try_series(package, registry) for package in project.packages(args.packages)]
    if not args.no_run:
        base = runtime.with_torch(interpreters.choose(args.python), registry)
        logs = cache.root() / "logs" / f"drift-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        for (drift, moved), case in itertools.product(tried, project.cases()):
            if case.opt_in or moved.name not in (package.name for package in case.packages):
                continue
            if reason := drifting.why_not_run(case, drift, moved, base):
                drift.checks += (Need(case.name, c.name, NOT_RUN, reason) for c in case.checks)
            else:
                scripts = runner.Runner(logs / moved.name, runner.most_processes())
                drift.checks += drifting.try_case(case, moved, base, registry, scripts)

    drifts = [drift for drift, _ in tried]
    holds = all(drift.holds for drift in drifts)
    if args.json:
        entries = [asdict(drift) | {"needed": drift.needed} for drift in drifts]
        print(json.dumps({"format": FORMAT, "holds": holds, "packages": entries}, indent=1))
    else:
        for drift in drifts:
            _show(drift)
    return 0 if holds else 1


def _show(drift: Drift) -> None:
    applies = f"applies, with the hooks of {drift.hooks}" if drift.applies else "DOES NOT APPLY"
    listed = "tested" if drift.tested else "untested"
    print(f"{drift.package} {drift.newest} ({listed}): {applies}; {_NEEDED[drift.needed]}")
    lines = [f"{n.case}, {n.check}: {n.verdict}: {n.detail}" for n in drift.checks]
    if drift.held_back:
        lines.insert(0, f"{drift.held_back} is out, but pip's constraints rule it out")
    for line in "\n".join(filter(None, [drift.problem, *lines])).splitlines():
        print(f"  {line}")
