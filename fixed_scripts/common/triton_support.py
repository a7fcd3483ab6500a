"""Whether the scripts' own Triton kernels can run. Each has a plain stand-in."""

import functools
import logging

import torch

from fixed_scripts.common.errors import first_line

logger = logging.getLogger("training")


@functools.cache
def is_usable(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds its launcher with a C compiler
    except Exception as error:
        logger.warning("going on without Triton's kernels, which is slower: %s", first_line(error))
        return False
    return True
