"""Say which cases this environment is exposed to, and the remedy for each."""

import argparse
from collections import Counter
from dataclasses import asdict

from trainmend import exposure, installs, progress
from trainmend.commands import environment
from trainmend.exposure import EXPOSED, VERDICTS
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    environment.add_target(parser)


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    packages = project.packages()
    cases = {case.name: case for case in project.cases()}
    rules = {
        folder.name: found
        for folder in sorted(project.root.glob("bench/*/"))
        if (found := exposure.rules_for(folder, cases.get(folder.name)))
    }
    every_rule = [rule for found in rules.values() for rule in found]
    modules = {package.module for package in packages}.union(*(r.modules for r in every_rule))
    libraries = {rule.without_library for rule in every_rule} - {""}
    python = environment.inspect(args, sorted(modules), sorted(libraries))
    present = {p.name: install for p in packages if (install := installs.find(p, python))}

    findings = [exposure.assess(name, found, python, present) for name, found in rules.items()]
    findings.sort(key=lambda finding: VERDICTS.index(finding.verdict))
    exposed = [finding.case for finding in findings if finding.verdict == EXPOSED]
    unchecked = sorted(cases.keys() - rules.keys())
    if not present:
        # Most often this is the tool's own environment, and all clear would mislead.
        progress.say(
            f"{python.executable} has none of the packages that trainmend patches. "
            "Name the interpreter that you train with: --python PATH"
        )
    if args.json:
        entries = [asdict(finding) for finding in findings]
        environment.print_json(python, exposed=exposed, cases=entries, unchecked=unchecked)
        return 1 if exposed else 0

    print(f"{python.executable} (Python {python.version})")
    for finding in findings:
        print(f"{finding.case}: {finding.verdict}. {finding.why}")
        for number, remedy in enumerate(finding.remedies):
            print(f"  {'or' if number else 'remedy'}: {remedy}")
    for name in unchecked:
        print(f"{name}: not checked. It has no patch and no doctor.toml")
    counts = Counter(finding.verdict for finding in findings)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return 1 if exposed else 0
