"""Lay out a package with its patches as commits, to edit them as source."""

import argparse
from pathlib import Path

from trainmend import interpreters, progress, runtime, trees, workspace
from trainmend.commands import options
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG")
    options.add_offline(parser)


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    project.require_checkout("editing a patch")
    package = project.package(args.package)
    folder = project.root / "edit" / package.name
    registry = options.registry(args)

    def lay_out_release(tree: Path) -> None:
        if package.installed:
            python = runtime.with_torch(interpreters.choose(None), registry)
            workspace.copy_sources(package, python.site_of(package.module), tree)
        else:
            trees.unpack(registry.fetch(package.release), tree)

    if folder.exists():
        workspace.require_current(package, folder)
    else:
        workspace.create(package, folder, lay_out_release)
    print(folder)
    progress.say(f"Edit the files there, then run `trainmend refresh {package.name}`.")
    return 0
