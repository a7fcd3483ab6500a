"""Check out an upstream repository under upstream/, with its series as commits."""

import argparse

from trainmend import progress, submodules
from trainmend.exporting import commits, recipe
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG")
    parser.add_argument("--mirror", metavar="URL", help="fetch from this URL or local clone")


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    project.require_checkout("checking out an upstream")
    submodule = submodules.find(project.root, args.package)
    packages = [package for package in project.packages() if package.name == submodule.name]
    patches = commits.for_upstream(recipe.load(packages[0])) if packages else []
    branch = submodules.check_out(submodule, patches, args.mirror)
    print(submodule.folder)
    series = "its series as commits" if patches else "no series to apply"
    progress.say(f"On branch {branch}: {submodule.commit[:12]}, with {series}.")
    return 0
