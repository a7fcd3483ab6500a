"""Write a series as upstream takes it: patches with tests, and the text to send."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from trainmend import files, progress, results
from trainmend.errors import SetupError
from trainmend.exporting import commits, recipe, texts
from trainmend.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: dist/PKG")


def run(args: argparse.Namespace) -> int:
    project = Project.find()
    package = project.package(args.package)
    plan = recipe.load(package)
    cases = project.cases([patch.case for patch in package.patches])
    recorded = {case.name: results.recorded(case, project.results) for case in cases}

    contents = {patch.path.name: patch.data for patch in commits.for_upstream(plan)}
    contents |= {name: text.encode() for name, text in plan.tests.items()}
    contents[texts.proposal_name(plan)] = _page(texts.proposal(plan, recorded))
    contents["README.md"] = _page(texts.instructions(plan))
    out = args.out or Path("dist", package.name)
    _require_room(out, contents)
    for name, data in contents.items():
        files.write_bytes(out / name, data)
        print(out / name)

    for name, result in recorded.items():
        if result is None or result.stale:
            progress.say(f"{name} has no current recorded result, so the text gives no figures.")
    progress.say("\n".join(["Upstream's rules:", *(f"  - {rule}" for rule in plan.rules)]))
    progress.say(f"Nothing was signed or sent. The steps are in {out / 'README.md'}.")
    return 0


def _page(paragraphs: Iterable[str]) -> bytes:
    return "\n\n".join(paragraphs).encode() + b"\n"


def _require_room(out: Path, contents: dict[str, bytes]) -> None:
    """The user edits these files, and `git am *.patch` would take a leftover patch too."""
    if out.exists() and not out.is_dir():
        raise SetupError(f"{out} is not a folder")
    for name in sorted({*contents, *(path.name for path in out.glob("*.patch"))}):
        if (out / name).exists() and (out / name).read_bytes() != contents.get(name):
            raise SetupError(
                f"{out / name} is not what this export would write. Nothing was changed: "
                "move it away, or choose another --out."
            )
