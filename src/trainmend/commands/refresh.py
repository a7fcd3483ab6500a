"""Rewrite a package's patches from the folder that `edit` made."""

import argparse

from packaging.version import Version

from trainmend import porting, progress, workspace
from trainmend.commands import options
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG")
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--release", type=Version, metavar="VERSION", help="write the variant for that release"
    )
    target.add_argument(
        "--patch",
        type=options.whole_number(1, 9999),
        metavar="N",
        help="the patch that takes the uncommitted edits, if the series has several",
    )


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    project.require_checkout("refreshing a patch")
    package = project.package(args.package)
    folder = workspace.folder_for(package, project.root, args.release)
    if args.release:
        changed = porting.refresh(package, args.release, folder)
    else:
        changed = workspace.refresh(package, folder, args.patch)
    for path in changed:
        print(path)
    if not changed:
        progress.say("The patches are up to date.")
    return 0
