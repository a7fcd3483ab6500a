"""Finds this rank's GPU, and the patched nvdiffrast."""

import importlib
import os
from typing import Any

import torch

from fixed_scripts.common.errors import InputError


def choose_device(
    wanted: torch.device | str | int | None, mesh_is_on: torch.device
) -> torch.device:
    if not torch.cuda.is_available():
        reason = "sees none" if torch.version.cuda else "is built without CUDA"
        raise InputError(
            "no GPU: nvdiffrast renders only on an NVIDIA GPU, "
            f"and torch {torch.__version__} {reason}"
        )
    count = torch.cuda.device_count()
    if wanted is None and mesh_is_on.type == "cuda":
        return mesh_is_on
    if wanted is None:
        # A job that never chose a device has all its ranks on the first. Some launchers show
        # each rank only its own GPU.
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if count > 1 else 0
        wanted = torch.cuda.current_device() or local_rank
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        raise InputError(f"{wanted!r} is no device; this process sees {count} GPU(s)") from None
    if device.type != "cuda" or (device.index or 0) >= count:
        raise InputError(f"cannot render on {device}: this process sees {count} GPU(s)")
    return device


def import_nvdiffrast() -> Any:
    try:
        dr = importlib.import_module("nvdiffrast.torch")
    except ImportError as error:
        raise InputError(
            f"cannot import nvdiffrast ({error}); build it from "
            "https://github.com/NVlabs/nvdiffrast, then run `trainmend apply nvdiffrast`"
        ) from None
    if not hasattr(dr, "device_context"):
        raise InputError(
            "this nvdiffrast is not patched, so a large mesh would kill the CUDA context; "
            "run `trainmend apply nvdiffrast`"
        )
    return dr
