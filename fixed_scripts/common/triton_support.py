"""Whether the scripts' own Triton kernels can run. Each has a plain stand-in."""

import functools
import logging

import torch
from torch.torch_version import TorchVersion

from fixed_scripts.common.errors import first_line

OLDEST = "3.6"

logger = logging.getLogger("training")


@functools.cache
def is_usable(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and torch.version.cuda
    if not on_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        if TorchVersion(triton.__version__) < OLDEST:
            raise ImportError(f"Triton {triton.__version__} is older than {OLDEST}")
        triton.runtime.driver.active.get_current_target()  # builds its launcher with a C compiler
    except Exception as error:
        logger.warning("going on without Triton's kernels, which is slower: %s", first_line(error))
        return False
    return True
