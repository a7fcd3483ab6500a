"""Finds the Python whose torch the arms will share."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from trainmend import processes, progress
from trainmend.errors import SetupError

OLDEST = Version("3.11")


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    search_path: list[str]
    distributions: dict[str, str]
    torch: str
    """Its torch's version; empty if it has none."""
    cuda: str
    """The CUDA version that its torch was built for; empty for a CPU build."""

    @property
    def is_supported(self) -> bool:
        return Version(self.version.rstrip("+")) >= OLDEST

    def site_of(self, module: str) -> Path:
        top = module.partition(".")[0]
        for entry in self.search_path:
            if (Path(entry) / top / "__init__.py").is_file():
                return Path(entry)
        raise SetupError(f"{self.executable} has no {top} installed")


def inspect(python: str | Path, *, isolated: bool = False) -> Interpreter:
    """`isolated` hides PYTHONPATH, as it is hidden from the arms."""
    source = Path(__file__).with_name("probe.py").read_bytes()
    command = [python, "-E", "-"] if isolated else [python, "-"]
    # From the file system's root, so that nothing in the current folder shadows a module.
    finished = processes.run(command, stdin=source, cwd=Path(os.sep), timeout=120)
    try:
        return Interpreter(**json.loads(finished.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        reason = "".join(finished.stderr.strip().splitlines()[-1:]) or "it gave no answer"
        raise SetupError(f"{python} is not a working Python: {reason}") from None


def choose(requested: str | None) -> Interpreter:
    """The requested Python, else the first with a CUDA torch, else the one running the tool."""
    if requested:
        if not (found := shutil.which(requested)):
            raise SetupError(f"--python {requested}: no such program")
        interpreter = inspect(Path(found).absolute())
        if not interpreter.is_supported:
            raise SetupError(f"{requested} is Python {interpreter.version}; {OLDEST} is the oldest")
        return interpreter

    own = inspect(sys.executable)
    if own.cuda:
        return own
    for python in _on_path():
        try:
            other = inspect(python)
        except SetupError:
            continue
        if other.cuda and other.is_supported:
            return other
        if other.cuda:
            progress.say(f"passing over the CUDA torch of {python}: it needs Python {OLDEST}+")
    return own


def _on_path() -> Iterator[Path]:
    # Links are not resolved: a virtual environment's python is a link to one without its torch.
    for folder in dict.fromkeys(os.get_exec_path()):
        found = shutil.which("python3", path=folder) or shutil.which("python", path=folder)
        if found and Path(found).parent != Path(sys.executable).parent:
            yield Path(found).absolute()
