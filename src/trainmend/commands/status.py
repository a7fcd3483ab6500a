"""Show which installed packages are patched."""

import argparse
from dataclasses import asdict, dataclass

from trainmend import conditions, inplace
from trainmend.commands import environment
from trainmend.installs import Install


@dataclass(frozen=True)
class Row:
    package: str
    state: str = "absent"
    patched: bool = False
    distribution: str = ""
    version: str = ""
    location: str = ""
    tested: bool = False
    detail: str = ""
    obstacle: str = ""
    next: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    environment.add_packages(parser, changes=False)


def run(args: argparse.Namespace) -> int:
    python, found = environment.survey(args)
    with inplace.locked(install.site for _, install in found if install):
        rows = [_describe(install) if install else Row(package.name) for package, install in found]
    if args.json:
        environment.print_json(python, packages=[asdict(row) for row in rows])
        return 0
    print(f"{python.executable} (Python {python.version})")
    for row in rows:
        state = (
            f"{row.state} ({row.detail})"
            if row.detail and row.detail != row.obstacle
            else row.state
        )
        print(f"{row.package} {row.version}".strip() + f": {state}")
        if row.obstacle or row.next:
            print(f"  {row.obstacle or f'to patch it: {row.next}'}")
    return 0


def _describe(install: Install) -> Row:
    condition = conditions.examine(install)
    obstacle = "" if condition.is_protected else conditions.obstacle(install, condition)
    return Row(
        package=install.package.name,
        state=condition.state,
        patched=condition.is_protected,
        distribution=install.distribution,
        version=install.version,
        location=str(install.site),
        tested=install.package.is_tested(install.version),
        detail=condition.detail,
        obstacle=obstacle,
        next="" if condition.is_protected or obstacle else install.command("apply"),
    )
