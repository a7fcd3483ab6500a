"""Thin sessions: the work is done by `trainmend`. Arguments after `--` are passed on."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
# uv would not see pip's configuration, which decides which build of torch is installed.
nox.options.default_venv_backend = "venv"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # see `install`

PYPROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *groups: str) -> None:
    # Python compiles what is imported, which is a small part of what is installed.
    session.install(
        "--no-compile", "--editable", ".", *nox.project.dependency_groups(PYPROJECT, *groups)
    )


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
    site = next(Path(session.virtualenv.location).glob("lib/python*/site-packages"))
    shutil.copy("tests/support/lazy_gc.pth", site)
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=8", *session.posargs)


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
    session.run(
        "pytest", "tests/fixed_scripts/mlm/under_mpirun.py", *session.posargs, env={"PATH": path}
    )


@nox.session
def poetry(session: nox.Session) -> None:
    """Lock a patched wheel with Poetry, which takes too long to install for `tests`."""
    install(session, "test")
    session.install("poetry")
    test = "tests/trainmend/overlay/test_locking.py"
    session.run("pytest", test, *session.posargs, env={"TRAINMEND_TEST_POETRY": "poetry"})


@nox.session
def jobs(session: nox.Session) -> None:
    """Try `run`, the guard and the scripts on the real jobs that are too slow for CI."""
    install(session, "test")
    session.install("--no-compile", "lightning")
    folders = ["tests/trainmend/watch", "tests/trainmend/guard", "tests/fixed_scripts"]
    session.run("pytest", *folders, *session.posargs, env={"TRAINMEND_TEST_JOBS": "1"})


@nox.session
def kernels(session: nox.Session) -> None:
    """Test the scripts' Triton kernels without a GPU, in Triton's interpreter."""
    install(session, "test")
    session.install("--no-compile", "triton>=3.9")
    test = "tests/fixed_scripts/test_kernels.py"
    session.run("pytest", test, *session.posargs, env={"TRITON_INTERPRET": "1"})


@nox.session
def drift(session: nox.Session) -> None:
    """Try each series on its package's newest release."""
    run_tool(session, "drift")


@nox.session
def matrix(session: nox.Session) -> None:
    """Apply, revert and build as a wheel each series, on every tested version of its package."""
    install(session, "test")
    whole = {"TRAINMEND_TEST_MATRIX": "1"}
    files = [
        f"tests/end_to_end/test_{name}.py" for name in ("versions", "megatron_port", "exports")
    ]
    session.run("pytest", *files, "tests/bench/test_measurements.py", *session.posargs, env=whole)


@nox.session
def release(session: nox.Session) -> None:
    """Fail unless every case's recorded result is current, and passes."""
    install(session)
    session.run("trainmend", "report", "--strict", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy and the check of imports, and warn of stale results."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", "--no-logo")
    session.run("mypy", "src", "fixed_scripts", "noxfile.py")
    added = sorted(map(str, Path("patches").glob("*/files")))
    session.run(
        "mypy", "--explicit-package-bases", *added, env={"MYPYPATH": os.pathsep.join(added)}
    )
    # One at a time, since every case has a reproduce.py.
    for manifest in sorted(Path("bench").glob("*/case.toml")):
        session.run("mypy", "bench/harness.py", *sorted(manifest.parent.glob("*.py")))
    with Path(session.create_tmp(), "report.md").open("w") as table:
        session.run(
            "trainmend", "report", "--strict", stdout=table, stderr=sys.stderr, success_codes=[0, 1]
        )
