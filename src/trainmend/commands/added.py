"""Write out the files that the patches add, to read or lint them as source."""

import argparse
from pathlib import Path

from trainmend import files, interpreters, runtime, trees
from trainmend.commands import options
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PKG", help="default: all")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options.add_offline(parser)


def run(args: argparse.Namespace) -> int:
    registry = options.registry(args)
    for package in Project.find().packages(args.packages):
        if package.installed:
            python = runtime.with_torch(interpreters.choose(None), registry)
            tree = trees.mirrored(package, python.site_of(package.module), patch=True)
        else:
            tree = trees.patched(package, registry.fetch(package.release))
        for patch in package.patches:
            for name in patch.added:
                files.write_bytes(args.out / name, (tree / name).read_bytes())
                print(args.out / name)
    return 0
