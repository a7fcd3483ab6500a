"""Build the patched wheels and their constraints file."""

import argparse
import shlex
from pathlib import Path

from trainmend import files, progress, trees, wheels
from trainmend.commands import options
from trainmend.errors import SetupError
from trainmend.packages import Package
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PKG", help="default: all that have a wheel")
    parser.add_argument(
        "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist"
    )
    options.add_offline(parser)


def run(args: argparse.Namespace) -> int:
    wanted = Project.find().packages(args.packages)
    registry = options.registry(args)
    originals: list[tuple[Package, Path]] = []
    for package in wanted:
        reason = package.no_wheel or wheels.obstacle(original := registry.fetch(package.release))
        if not reason:
            originals.append((package, original))
            continue
        note = f"{package.name} is never built as a wheel: {reason}. "
        note += f"Patch it in place with `trainmend apply {package.name}`."
        if args.packages:
            raise SetupError(note)
        progress.say(note)
    if not originals:
        raise SetupError("there is no wheel to build")

    for package, original in originals:
        trees.patched(package, original)  # a series that fails stops us before any wheel is written
    for package, original in originals:
        wheel = wheels.build(package, original, args.out)
        print(f"{files.sha256(wheel)}  {wheel}")

    packages = [package for package, _ in originals]
    constraints = wheels.write_constraints(packages, args.out)
    install = ["pip", "install", "--find-links", str(args.out), "-c", str(constraints)]
    install += (package.release.distribution for package in packages)
    progress.say(f"Install over the originals with:\n  {shlex.join(install)}")
    return 0
