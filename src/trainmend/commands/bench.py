"""Run only the benchmarks, original against patched."""

import argparse

from trainmend.commands import proving
from trainmend.project import Project

configure = proving.configure


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    cases = [
        case for case in proving.select(project, args.cases) if case.benchmarks or case.figures
    ]
    return proving.prove(project, cases, args, run_checks=False)
