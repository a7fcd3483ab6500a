"""The text to send upstream, and the instructions for whoever sends it."""

import re
import shlex
from collections.abc import Iterator, Mapping

from trainmend.exporting import commits, measured
from trainmend.exporting.recipe import Recipe
from trainmend.reporting import escaping
from trainmend.results import Recorded

DISCLOSURE = "An AI model wrote this code, its tests and this text."


def proposal_name(recipe: Recipe) -> str:
    return "issue.md" if recipe.is_issue else "pull-request.md"


def proposal(recipe: Recipe, results: Mapping[str, Recorded | None]) -> Iterator[str]:
    """Its paragraphs."""
    yield f"# {escaping.prose(recipe.title)}"
    yield DISCLOSURE
    for step in recipe.steps:
        yield f"## {escaping.prose(step.patch.subject)}"
        for paragraph in commits.message_of(step.patch).decode().split("\n\n")[1:]:
            yield re.sub(r"^(\w+):", r"**\1:**", escaping.prose(paragraph))

    yield "## Reproducer"
    yield from _inline_reproducer(recipe) if recipe.is_issue else _reproducer(recipe)
    yield "## Measured results"
    for case, recorded in results.items():
        yield from measured.paragraphs(recipe.package, case, recorded)
    if recipe.notes:
        yield "## Notes"
        yield "\n".join(f"- {note}" for note in recipe.notes)


def instructions(recipe: Recipe) -> Iterator[str]:
    package = recipe.package
    yield f"# Sending this to {package.repo}"
    yield f"Nothing has been signed or sent; both are yours to do. {DISCLOSURE}"
    yield "## Upstream's rules"
    yield "\n".join(f"- {rule}" for rule in recipe.rules)
    yield f"They change, so read them first in upstream's {recipe.rules_from}."
    yield "## Steps"
    where = "commit below" if package.commit else f"commit of release {package.release.version}"
    yield f"In a clone that Python imports, at the {where}, with `EXPORT` set to this folder:"
    yield escaping.block("\n".join(_commands(recipe)), "sh")
    if recipe.is_issue:
        yield "That is for your own copy. Send no pull request: open an issue with `issue.md`."
    else:
        yield (
            "Read every line, and check that the fault is still there on that branch. Then push to "
            "your fork, and describe the change in your own words, from `pull-request.md`."
        )


def _commands(recipe: Recipe) -> Iterator[str]:
    yield shlex.join(["git", "switch", "--create", recipe.steps[0].patch.case]) + (
        f" {recipe.package.commit}".rstrip()
    )
    yield 'git am "$EXPORT"/*.patch'
    yield _test_command(recipe)
    if not recipe.is_issue:
        base = f"HEAD~{len(recipe.steps)}"
        amend = "git commit --amend --no-edit --reset-author" + " --signoff" * recipe.sign_off
        yield f"git rebase --exec '{amend}' {base}  # makes the commits yours"
        yield f"git rebase --onto origin/{recipe.branch} {base}"


def _test_command(recipe: Recipe) -> str:
    return shlex.join(["python", "-m", "pytest", *recipe.tests])


def _reproducer(recipe: Recipe) -> Iterator[str]:
    source = recipe.source_root + recipe.package.module.replace(".", "/")
    yield "The new tests fail without the fix, and pass with it. On this branch:"
    commands = [
        f"git restore --source HEAD~{len(recipe.steps)} {source}",
        f"{_test_command(recipe)}  # fails",
        f"git restore {source}",
        f"{_test_command(recipe)}  # passes",
    ]
    yield escaping.block("\n".join(commands), "sh")


def _inline_reproducer(recipe: Recipe) -> Iterator[str]:
    for name, text in recipe.tests.items():
        yield f"Save this as `{name}`, and run it with pytest:"
        yield escaping.block(text, "python")
