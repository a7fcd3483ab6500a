"""Turn results into a Markdown table, an HTML page and a plot."""

import argparse
from pathlib import Path

from trainmend import files, progress
from trainmend.errors import SetupError
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="recorded results, or a run's log folder (default: the project's recorded results)",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the page")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also write the plot, as SVG")
    parser.add_argument("--docs", action="store_true", help="rewrite the figures in the docs")


def run(args: argparse.Namespace) -> int:
    from trainmend.reporting import docs, markdown, page, plot, sources

    project = Project.find()
    if args.docs and args.folder:
        raise SetupError("--docs takes the project's recorded results, so it takes no folder")
    if args.plot and args.plot.suffix.lower() != ".svg":
        raise SetupError(f"--plot writes SVG, so {args.plot} must end in .svg")
    folder = args.folder or project.results
    found = sources.load(project, folder)

    outputs = {}
    if args.docs:
        project.require_checkout("--docs")
        outputs = docs.outdated(project.root, found)
    if args.html:
        claims = {case.name: case.claim for case in project.cases()}
        outputs[args.html] = page.render(found, claims, folder)
    if args.plot:
        outputs[args.plot] = plot.draw(found)
    for path, text in outputs.items():
        files.write_bytes(path, text.encode())
        progress.say(f"wrote {path}")
    if not args.docs:
        print(markdown.of_all(found), end="")
    return 0
