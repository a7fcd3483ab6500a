"""The files that cryoSBI reads, and that training can start from."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fixed_scripts.common import saving
from fixed_scripts.common.errors import InputError

# zuko 1.6 named the two buffers of a flow's base distribution.
_RENAMED = {"_0": "loc", "_1": "scale", "loc": "_0", "scale": "_1"}
_BASE_BUFFER = re.compile(rf"((?:.*\.)?base\.)({'|'.join(_RENAMED)})")


@dataclass(frozen=True)
class Outputs:
    estimator: Path
    losses: Path

    def check(self) -> None:
        """Now, and not after the last epoch."""
        if self.estimator.resolve() == self.losses.resolve():
            raise InputError(f"--estimator_file and --loss_file are both {self.losses}")
        for flag, path in (("--estimator_file", self.estimator), ("--loss_file", self.losses)):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.exists() and not path.is_file():
                    raise InputError(f"{path} ({flag}) is a folder or a device, not a file")
            except OSError as error:
                raise InputError(f"cannot write {path} ({flag}): {error.strerror}") from None
            if not os.access(path.parent, os.W_OK):
                raise InputError(f"cannot write {path} ({flag}): its folder is read-only")

    def beside_estimator(self, suffix: str) -> Path:
        return self.estimator.with_name(self.estimator.name + suffix)

    def write(self, state: dict[str, Any], *, suffixes: list[str]) -> None:
        """A bare state dict and a bare tensor: cryoSBI would refuse a version field."""
        for suffix in suffixes:
            saving.save_atomically(state["estimator"], self.beside_estimator(suffix))
        saving.save_atomically(torch.tensor(state["epoch_losses"]), self.losses)


def load_weights(path: Path, estimator: nn.Module) -> None:
    where = f"{path} (--state_dict_file)"
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{where}: {error.strerror or error}") from None
    except Exception:
        weights = None
    if not (isinstance(weights, dict) and all(isinstance(key, str) for key in weights)):
        raise InputError(f"{where} is damaged, or is not a state dict")
    for key, value in weights.items():
        if isinstance(value, Tensor) and value.isnan().any():
            raise InputError(f"{where}: `{key}` holds NaN; start from an earlier epoch's file")
    wanted = set(estimator.state_dict())
    try:
        estimator.load_state_dict({_name(key, wanted): value for key, value in weights.items()})
    except RuntimeError as error:
        raise InputError(f"{where} does not fit the network: {error!s:.600}") from None


def _name(key: str, wanted: set[str]) -> str:
    """The key under the installed zuko's name for it."""
    match = None if key in wanted else _BASE_BUFFER.fullmatch(key)
    return match[1] + _RENAMED[match[2]] if match else key
