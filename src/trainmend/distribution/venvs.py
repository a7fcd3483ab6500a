"""Environments that add what a case lacks to the user's Python, without changing that Python."""

from collections.abc import Sequence
from pathlib import Path

from trainmend.base import cache, interpreters, processes, progress
from trainmend.base.errors import SetupError
from trainmend.base.interpreters import Interpreter
from trainmend.distribution.registry import Registry

DEFAULT_TORCH = "2.13.0"


def with_torch(base: Interpreter, registry: Registry) -> Interpreter:
    if base.torch:
        return base
    try:
        return _layer(base, "torch", [f"torch=={DEFAULT_TORCH}"], registry)
    except SetupError as error:
        if not registry.wheelhouse:
            raise
        raise SetupError(
            f"{base.executable} has no torch, and a wheelhouse does not carry one. "
            "Name a Python that has it with --python."
        ) from error


def for_case(
    base: Interpreter, name: str, requirements: Sequence[str], registry: Registry
) -> Interpreter:
    # Naming the installed torch makes pip report a conflict where it would fetch another one.
    same_torch = [f"torch=={version}"] if (version := base.distributions.get("torch")) else []
    return _layer(base, name, [*requirements, *same_torch], registry)


def _layer(
    base: Interpreter, label: str, requirements: Sequence[str], registry: Registry
) -> Interpreter:
    """A virtual environment that sees `base`'s packages, so pip adds only what is missing."""

    def build(folder: Path) -> None:
        with progress.working(f"installing what {label} needs (first run only)"):
            created = processes.run([base.executable, "-m", "venv", "--without-pip", folder])
            if created.status:
                reason = (created.stderr or created.stdout).strip()
                raise SetupError(f"{base.executable} cannot make a virtual environment: {reason}")
            lines = (f"import site; site.addsitedir({entry!a})\n" for entry in base.search_path)
            site = next(folder.glob("lib/python*/site-packages"))
            (site / "trainmend-base.pth").write_text("".join(lines))
            if requirements:
                args = ["install", "--no-compile", "--no-warn-script-location", *requirements]
                registry.pip(f"install what {label} needs", args, folder / "bin" / "python")

    inputs = [base.executable, base.version, base.search_path, sorted(base.distributions.items())]
    # Not named by `label`, so that cases with the same needs share one.
    folder = cache.folder("environments", "python", [inputs, sorted(requirements)], build)
    return interpreters.inspect(folder / "bin" / "python", isolated=True)
