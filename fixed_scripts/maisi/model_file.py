"""The file that the tutorial's inference reads, and that training can start from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor
from monai.utils import enums

from fixed_scripts.common import saving
from fixed_scripts.common.errors import InputError

FORMAT = 1


def write(path: Path, state: dict[str, Any], *, epoch: int, timesteps: int) -> None:
    content = {
        "format": FORMAT,
        "epoch": epoch,
        "loss": state["epoch_loss"],
        "num_train_timesteps": timesteps,
        "scale_factor": state["scale_factor"],
        "unet_state_dict": state["unet"],
    }
    saving.save_atomically(content, path)


def load_weights(path: Path, unet: torch.nn.Module) -> None:
    where = f"{path} (`existing_ckpt_filepath`)"
    try:
        with torch.serialization.safe_globals(_meta_tensor_parts()):
            weights = torch.load(path, map_location="cpu", weights_only=True)["unet_state_dict"]
    except OSError as error:
        raise InputError(f"{where}: {error.strerror}") from None
    except KeyError:
        raise InputError(f"{where}: `unet_state_dict` is missing") from None
    except Exception as error:
        raise InputError(f"{where}: cannot be loaded: {error}") from None
    try:
        unet.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{where} does not fit `diffusion_unet_def`: {error!s:.600}") from None


def _meta_tensor_parts() -> list[Any]:
    """The original saves `scale_factor` as a MetaTensor, with the NIfTI header in numpy arrays."""
    rebuild_array, rebuild_scalar = np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]
    return [
        MetaTensor,
        enums.MetaKeys,
        enums.SpaceKeys,
        enums.TraceKeys,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"},
        rebuild_array,
        rebuild_scalar,
        # Files written under numpy 1 name them by its module.
        (rebuild_array, "numpy.core.multiarray._reconstruct"),
        (rebuild_scalar, "numpy.core.multiarray.scalar"),
    ]
