"""A folder of numbered checkpoints: which to resume from, and which to keep."""

import errno
import fcntl
import logging
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from fixed_scripts.common import saving
from fixed_scripts.common.errors import InputError

FORMAT = 1
KEPT = 2

logger = logging.getLogger("training")


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    config: dict[str, Any]
    """Whatever must stay the same for a resumed run to be the same run."""

    NAME: ClassVar[str] = "step-{:09}.pt"

    def path_of(self, step: int) -> Path:
        return self.folder / self.NAME.format(step)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second run out of the folder, for as long as this process lives."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / ".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}") from None
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error means a file system without locks, which is no reason to stop.
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"another run is still using {self.folder}") from None
            for leftover in self.folder.glob(str(saving.scratch_of(self._pattern))):
                leftover.unlink()
            yield

    def newest_good(self) -> Path | None:
        """Damaged ones that are newer are renamed, so that they never push out a good one."""
        damaged: list[tuple[Path, str]] = []
        for path in self._newest_first():
            if not (damage := find_damage(path)):
                self.load(path)
                for bad, reason in damaged:
                    good = path.relative_to(self.folder)
                    logger.warning("%s is damaged (%s); falling back to %s", bad, reason, good)
                    bad.replace(bad.with_suffix(".damaged"))
                return path
            damaged.append((path, damage))
        if damaged:
            listing = "; ".join(f"{bad.relative_to(self.folder)}: {why}" for bad, why in damaged)
            raise InputError(
                f"every checkpoint in {self.folder} is damaged ({listing}). Restore one, or move "
                "the folder away to start again."
            )
        return None

    def load(self, path: Path) -> dict[str, Any]:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; every rank must see this folder") from None
        except Exception as error:
            raise InputError(f"{path} is not a checkpoint of this script: {error}") from None
        version = content.get("format") if isinstance(content, dict) else None
        if version != FORMAT:
            raise InputError(f"{path} has format {version}; this release reads format {FORMAT}")
        for key, then, now in differences(content["config"], self.config):
            raise InputError(
                f"{path} comes from another configuration: `{key}` was {then!r}, and is now "
                f"{now!r}. Change it back to resume, or use another output folder."
            )
        return dict(content)

    def write(self, step: int, state: dict[str, Any], rng: list[dict[str, Any]]) -> Path:
        path = self.path_of(step)
        content = {
            "format": FORMAT,
            "config": self.config,
            "step": step,
            "state": state,
            "rng": rng,
        }
        saving.save_atomically(content, path)
        for old in self._newest_first()[KEPT:]:
            self._retire(old)
        return path

    def _retire(self, path: Path) -> None:
        path.unlink()

    @property
    def _pattern(self) -> Path:
        return Path(re.sub(r"\{.*\}", "*", self.NAME))

    def _newest_first(self) -> list[Path]:
        names = (
            str(path.relative_to(self.folder)) for path in self.folder.glob(str(self._pattern))
        )
        steps = {int(digits[0]) for name in names if (digits := re.search(r"\d+", name))}
        return [path for path in map(self.path_of, sorted(steps, reverse=True)) if path.exists()]


def find_damage(path: Path) -> str:
    """torch.load ignores the archive's checksums, and would take a flipped bit for a weight."""
    try:
        file = path.open("rb")
    except OSError as error:  # unreadable is not damaged: it may be whole
        raise InputError(f"{path}: {error.strerror}") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            entry = archive.testzip()
    except Exception as error:
        return str(error) or type(error).__name__
    return f"wrong checksum for {entry}" if entry else ""


def differences(then: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(then, Mapping) and isinstance(now, Mapping):
        for name in dict.fromkeys([*then, *now]):
            yield from differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield key, then, now
