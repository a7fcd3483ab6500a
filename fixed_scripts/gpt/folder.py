"""The shared checkpoints, in Megatron-LM's folder layout."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fixed_scripts.common import saving
from fixed_scripts.common.checkpoints import Checkpoints, find_damage
from fixed_scripts.common.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"
_TEMPORARY = "temporary"


@dataclass(frozen=True)
class Folder(Checkpoints):
    """Saves at the interval and at the end stay, as in the original. The others are marked."""

    interval: int | None = None
    last: int = 0

    NAME = "iter_{:07}/mp_rank_00/model_optim_rng.pt"

    def is_milestone(self, step: int) -> bool:
        return step == self.last or bool(self.interval and step % self.interval == 0)

    def write(self, step: int, state: dict[str, Any], rng: list[dict[str, Any]]) -> Path:
        path = self.path_of(step)
        if self.is_milestone(step):
            path.with_name(_TEMPORARY).unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        saving.sync_folder(path.parents[1])
        if not (self.is_milestone(step) or path.exists()):
            path.with_name(_TEMPORARY).touch()
        super().write(step, state, rng)
        with saving.replacing(self.folder / TRACKER) as file:
            file.write(b"%d" % step)
        return path

    def tracked(self) -> Path:
        """The checkpoint that the tracker names. It changes nothing in the folder."""
        tracker = self.folder / TRACKER
        try:
            path = self.path_of(int(tracker.read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise InputError(f"{tracker} (--load): {error.strerror}") from None
        except ValueError:
            raise InputError(f"{tracker} (--load): must hold the number of an iteration") from None
        if damage := find_damage(path):
            raise InputError(f"{path} is damaged ({damage}); name an earlier one in {tracker}")
        self.load(path)
        return path

    def _retire(self, path: Path) -> None:
        if (mark := path.with_name(_TEMPORARY)).exists():
            path.unlink()
            mark.unlink()
            with contextlib.suppress(OSError):  # whatever else was put there stays
                path.parent.rmdir()
                path.parents[1].rmdir()
