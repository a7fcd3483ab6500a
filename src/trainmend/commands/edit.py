"""Lay out a package with its patches as commits, to edit them as source."""

import argparse
from pathlib import Path

from packaging.version import Version

from trainmend import catalogue, interpreters, porting, progress, runtime, trees, workspace
from trainmend.commands import options
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG")
    parser.add_argument(
        "--release", type=Version, metavar="VERSION", help="fit the hooks to that release"
    )
    options.add_offline(parser)


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    project.require_checkout("editing a patch")
    package = project.package(args.package)
    folder = workspace.folder_for(package, project.root, args.release)
    registry = options.registry(args)

    def lay_out_release(tree: Path) -> None:
        if args.release:
            wheel = catalogue.offer(package, args.release, registry).fetch(registry)
            trees.unpack(wheel, tree, only_python=package.installed)
        elif package.installed:
            python = runtime.with_torch(interpreters.choose(None), registry)
            workspace.copy_sources(package, python.site_of(package.module), tree)
        else:
            trees.unpack(registry.fetch(package.release), tree)

    if folder.exists():
        workspace.require_current(package, folder)
    elif args.release:
        porting.create(package, args.release, folder, lay_out_release)
    else:
        workspace.create(package, folder, lay_out_release)
    print(folder)
    for reject in porting.rejects(folder):
        progress.say(f"did not fit: {reject}")
    release = f" --release {args.release}" if args.release else ""
    progress.say(f"Edit the files there, then run `trainmend refresh {package.name}{release}`.")
    return 0
