"""Show the cases, their patches and their recorded GPU results."""

import argparse
import json

from trainmend import results
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    cases = [(case, results.recorded(case, project.results)) for case in project.cases()]
    if args.json:
        entries = [
            {
                "case": case.name,
                "claim": case.claim,
                "evidence": case.evidence,
                "outcome": case.outcome,
                "opt_in": case.opt_in,
                "packages": {package.name: package.release.version for package in case.packages},
                "patches": case.patch_hashes,
                "recorded": recorded and recorded.to_json(),
            }
            for case, recorded in cases
        ]
        print(json.dumps({"format": results.FORMAT, "cases": entries}, indent=1))
        return 0

    from trainmend import table

    rows = [
        [
            case.name + " (opt-in)" * case.opt_in,
            ", ".join(f"{package.name} {package.release.version}" for package in case.packages),
            case.claim,
            table.describe_recorded(recorded),
        ]
        for case, recorded in cases
    ]
    table.show(("case", "patches", "claim", "GPU result"), [rows])
    return 0
