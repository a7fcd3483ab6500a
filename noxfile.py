"""Thin sessions: the work is done by `trainmend`. Arguments after `--` are passed on."""

import os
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
def deepspeed(session: nox.Session) -> None:
    """On two CPU ranks under mpirun and ZeRO, a plain Trainer script fails and train_mlm trains."""
    install(session, "launchers")
    path = os.environ["PATH"]
    if not shutil.which("mpirun"):
        prefix = Path(session.virtualenv.location, "openmpi")
        path += f"{os.pathsep}{prefix / 'bin'}"
        if not (prefix / "bin/mpirun").exists():
            conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
            if not conda:
                session.error("it needs mpirun (`apt-get install openmpi-bin`), or conda to get it")
            where = ["--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
            session.run(conda, "create", "--yes", *where, "openmpi", external=True, silent=True)
    session.run("pytest", "tests/launchers/under_mpirun.py", *session.posargs, env={"PATH": path})


@nox.session
def drift(session: nox.Session) -> None:
    """Try each series on its package's newest release."""
    run_tool(session, "drift")


@nox.session
def matrix(session: nox.Session) -> None:
    """Apply and revert each series on every tested version of its package."""
    install(session, "test")
    whole = {"TRAINMEND_TEST_MATRIX": "1"}
    files = [f"tests/end_to_end/test_{name}.py" for name in ("versions", "megatron_port")]
    session.run("pytest", *files, *session.posargs, env=whole)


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
