"""A package's `export/` folder: what its upstream asks for, and the tests for each patch."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainmend import files
from trainmend.errors import SetupError
from trainmend.packages import Package
from trainmend.series import Patch
from trainmend.settings import Settings


@dataclass(frozen=True)
class Step:
    """A patch with what goes into the same commit."""

    patch: Patch
    tests: dict[str, str]
    """New files, by their paths in the repository."""
    diffs: tuple[str, ...]
    """Changes to upstream's own tests."""


@dataclass(frozen=True)
class Recipe:
    package: Package
    title: str
    is_issue: bool
    """Upstream takes no pull requests."""
    source_root: str
    branch: str
    sign_off: bool
    header: str
    """What every new file has to start with."""
    rules: tuple[str, ...]
    rules_from: str
    notes: tuple[str, ...]
    steps: tuple[Step, ...]

    @property
    def tests(self) -> dict[str, str]:
        return {name: self.header + text for s in self.steps for name, text in s.tests.items()}


def load(package: Package) -> Recipe:
    folder = package.folder / "export"
    if not (folder / "export.toml").is_file():
        raise SetupError(f"{package.name} cannot be exported: there is no {folder}/export.toml")
    settings = Settings.load(folder / "export.toml")
    recipe = Recipe(
        package=package,
        title=settings.get("title", str),
        is_issue=settings.choice("send_as", ("pull request", "issue"), "pull request") == "issue",
        source_root=settings.matching("source_root", r"(\w+/)+", "a folder such as src/", ""),
        branch=settings.matching("branch", r"\w[\w./-]*", "a branch name"),
        sign_off=settings.get("sign_off", bool, False),
        header=settings.get("header", str, ""),
        rules=tuple(map(one_line, settings.strings("rules"))),
        rules_from=settings.get("rules_from", str),
        notes=tuple(map(one_line, settings.strings("notes"))),
        steps=_steps(package, folder),
    )
    settings.close()
    return recipe


def one_line(text: str) -> str:
    return " ".join(text.split())


def _steps(package: Package, folder: Path) -> tuple[Step, ...]:
    patches = {patch.path.name[:4]: patch for patch in package.patches}
    for child in folder.iterdir():
        if re.fullmatch(r"\d+", child.name) and child.name not in patches:
            raise SetupError(f"{child} holds tests for a patch that the series does not have")
    return tuple(_step(patch, folder / number) for number, patch in patches.items())


def _step(patch: Patch, folder: Path) -> Step:
    tests = {
        path.relative_to(folder).as_posix(): files.read_text(path)
        for path in sorted(folder.rglob("*.py"))
    }
    if not tests:
        raise SetupError(f"{patch.name} has no regression test: add one under {folder}")
    return Step(patch, tests, tuple(map(files.read_text, sorted(folder.rglob("*.diff")))))
