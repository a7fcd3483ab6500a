"""Trainer's checkpoint folders: each appears whole or not at all, and is checked before use."""

import json
import logging
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fixed_scripts.common.checkpoints import KEPT, differences
from fixed_scripts.common.errors import InputError
from fixed_scripts.common.jsonfile import Entry
from fixed_scripts.common.saving import sync_folder as sync

FORMAT = 1
MANIFEST = "manifest.json"

logger = logging.getLogger("training")

_NAME = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Folders:
    output: Path
    config: dict[str, Any]
    """Whatever must stay the same for a resumed run to be the same run."""
    limit: int | None = None

    @property
    def staging(self) -> Path:
        return self.output / "_saving"

    def at(self, step: int) -> Path:
        return self.output / f"checkpoint-{step}"

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def newest_good(self) -> Path | None:
        """Damaged ones that are newer are renamed, so that they never push out a good one."""
        damaged = {}
        for folder in self._newest_first():
            if damage := _find_damage(folder):
                damaged[folder] = damage
                continue
            for key, then, now in differences(_manifest(folder)["config"], self.config):
                raise InputError(
                    f"{folder} comes from another configuration: `{key}` was {then!r}, and is "
                    f"now {now!r}. Change it back to resume, or use another --output_dir."
                )
            for bad, reason in damaged.items():
                logger.warning("%s is damaged (%s); falling back to %s", bad, reason, folder.name)
                shutil.rmtree(aside := bad.with_suffix(".damaged"), ignore_errors=True)
                bad.rename(aside)
            return folder
        if damaged:
            listing = "; ".join(f"{folder.name}: {reason}" for folder, reason in damaged.items())
            raise InputError(
                f"no checkpoint in {self.output} can be used ({listing}). Restore one, or use "
                "another --output_dir. To go on from another script's checkpoint, also pass "
                "--resume_from_checkpoint."
            )
        return None

    def publish(self, step: int, checksums: dict[str, int], *, scheduled: bool) -> None:
        """Moves the staged checkpoint, whose files are synced, into place."""
        target = self.at(step)
        staged = self.staging / target.name
        manifest = {
            "format": FORMAT,
            "config": self.config,
            "scheduled": scheduled or _was_scheduled(target, default=False),
            "files": checksums,
        }
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for path in {staged / MANIFEST, *((staged / name).parent for name in checksums)}:
            sync(path)
        if target.exists():  # Trainer saves a step again after an evaluation at the epoch's end
            self._discard(target)
        staged.rename(target)
        sync(self.output)

    def prune(self, best: str | None) -> None:
        """Saves by the clock or a signal never push out those that Trainer's schedule asked for."""
        folders = self._newest_first()
        scheduled = [folder for folder in folders if _was_scheduled(folder, default=True)]
        if self.limit and self.limit > 0:  # to Trainer, any other is no limit
            del scheduled[self.limit :]
        kept = {folder.name for folder in folders[:KEPT] + scheduled}
        for folder in folders:
            if folder.name not in kept | {Path(best or "").name}:
                self._discard(folder)

    def publish_model(self) -> None:
        """Moves the staged model's files up, each of them whole."""
        for path in sorted((self.staging / "model").iterdir()):
            sync(path)
            if (target := self.output / path.name).is_dir():
                self._discard(target)
            path.replace(target)
        sync(self.output)

    def _discard(self, folder: Path) -> None:
        """By renaming, since a kill during its removal would leave half a checkpoint."""
        folder.rename(self.staging / f"old-{folder.name}")

    def _newest_first(self) -> list[Path]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self.output.iterdir())
        return [path for _, path in sorted(((-int(m[1]), path) for m, path in matches if m))]


def check_named(folder: Path) -> None:
    """One that the user named may be another script's, and then has no checksums."""
    if not (folder / "trainer_state.json").is_file():
        raise InputError(f"--resume_from_checkpoint {folder}: it has no trainer_state.json")
    if (folder / MANIFEST).exists() and (damage := _find_damage(folder)):
        raise InputError(f"--resume_from_checkpoint {folder}: it is damaged ({damage})")


def best_beside(folder: Path) -> str | None:
    """Where its best checkpoint is now. Trainer stores a path, which a moved run outdates."""
    stored = Entry.load(folder / "trainer_state.json").table().get("best_model_checkpoint")
    best = stored and folder.parent / Path(stored).name
    return str(best) if best and best.is_dir() else None


def seal(folder: Path, share: int, shares: int) -> dict[str, int]:
    """Syncs one rank's share of the files, and gives their checksums."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())[share::shares]
    for path in files:
        sync(path)
    return {str(path.relative_to(folder)): _checksum(path) for path in files}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _manifest(folder: Path) -> Any:
    return json.loads((folder / MANIFEST).read_text())


def _was_scheduled(folder: Path, *, default: bool) -> bool:
    try:
        return bool(_manifest(folder)["scheduled"])
    except (OSError, ValueError, KeyError, TypeError):
        return default


def _find_damage(folder: Path) -> str:
    try:
        manifest = _manifest(folder)
        if (version := manifest["format"]) != FORMAT:
            raise InputError(f"{folder} has format {version}; this release reads format {FORMAT}")
        if not isinstance(manifest["config"], dict):
            raise TypeError
        for name, checksum in manifest["files"].items():
            if _checksum(folder / name) != checksum:
                return f"wrong checksum for {name}"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:  # unreadable is not damaged: it may be whole
        raise InputError(f"{error.filename or folder}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} is not valid"
    return ""
