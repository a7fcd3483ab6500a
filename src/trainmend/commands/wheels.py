"""Build the patched wheels and their constraints file."""

import argparse
import shlex
from pathlib import Path

from trainmend import files, progress, trees, wheels
from trainmend.commands import options
from trainmend.errors import SetupError
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PKG", help="default: all that have a wheel")
    parser.add_argument(
        "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist"
    )
    options.add_offline(parser)


def run(args: argparse.Namespace) -> int:
    packages = Project.find().packages(args.packages)
    for package in packages:
        if package.no_wheel and args.packages:
            raise SetupError(f"{package.name} is never built as a wheel: {package.no_wheel}")
    packages = [package for package in packages if not package.no_wheel]

    registry = options.registry(args)
    originals = [registry.fetch(package.release) for package in packages]
    for package, original in zip(packages, originals, strict=True):
        trees.patched(package, original)  # a series that fails stops us before any wheel is written
    for package, original in zip(packages, originals, strict=True):
        wheel = wheels.build(package, original, args.out)
        print(f"{files.sha256(wheel)}  {wheel}")

    constraints = wheels.write_constraints(packages, args.out)
    install = ["pip", "install", "--find-links", str(args.out), "-c", str(constraints)]
    install += (package.release.distribution for package in packages)
    progress.say(f"Install over the originals with:\n  {shlex.join(install)}")
    return 0
