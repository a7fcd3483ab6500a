"""Thin sessions: the work is done by `trainmend`. Arguments after `--` are passed on."""

import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
# uv would not see pip's configuration, which decides which build of torch is installed.
nox.options.default_venv_backend = "venv"

PYPROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *groups: str) -> None:
    session.install("--editable", ".", *nox.project.dependency_groups(PYPROJECT, *groups))


def run_tool(session: nox.Session, command: str) -> None:
    install(session)
    session.run("trainmend", command, *session.posargs, terminate_timeout=10)


@nox.session
def verify(session: nox.Session) -> None:
    """Show each crash in the original, its absence once patched, and what the patch costs."""
    run_tool(session, "verify")


@nox.session
def bench(session: nox.Session) -> None:
    """Run only the benchmarks."""
    run_tool(session, "bench")


@nox.session
def wheels(session: nox.Session) -> None:
    """Write the patched wheels and their constraints file to dist/."""
    run_tool(session, "wheels")


@nox.session
def upstream(session: nox.Session) -> None:
    """Check out one upstream, and apply its series as commits: nox -s upstream -- PKG."""
    run_tool(session, "upstream")


@nox.session
def export(session: nox.Session) -> None:
    """Write a series as upstream takes it: nox -s export -- PKG --out DIR."""
    run_tool(session, "export")


@nox.session
def tests(session: nox.Session) -> None:
    """Test the tool, and the patches on the real libraries."""
    install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff and mypy, on the code that the patches add too."""
    install(session, "lint")
    added = Path(session.create_tmp()) / "added"
    shutil.rmtree(added, ignore_errors=True)
    session.run("trainmend", "added", "--out", added, silent=True)
    added_files = sorted(added.rglob("*.py"))

    session.run("ruff", "check", ".", *added_files)
    session.run("ruff", "format", "--check", ".", *added_files)
    session.run("mypy", "src", "fixed_scripts", "noxfile.py")
    session.run("mypy", "--explicit-package-bases", *added_files, env={"MYPYPATH": str(added)})
    # One at a time, since every case has a reproduce.py.
    for manifest in sorted(Path("bench").glob("*/case.toml")):
        session.run("mypy", "bench/harness.py", *sorted(manifest.parent.glob("*.py")))
