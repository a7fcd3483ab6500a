"""Rewrite a package's patches from the folder that `edit` made."""

import argparse

from trainmend import progress, workspace
from trainmend.commands import options
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG")
    parser.add_argument(
        "--patch",
        type=options.whole_number(1, 9999),
        metavar="N",
        help="the patch that takes the uncommitted edits, if the series has several",
    )


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    project.require_checkout("refreshing a patch")
    package = project.package(args.package)
    changed = workspace.refresh(package, project.root / "edit" / package.name, args.patch)
    for path in changed:
        print(path)
    if not changed:
        progress.say("The patches are up to date.")
    return 0
