"""Recognises running out of memory under its disguises, and finds a micro-batch that fits."""

import gc
import re
from collections.abc import Callable

import torch

_EXHAUSTED = re.compile(
    r"out of memory|can't allocate memory|CU(BLAS|DNN)_STATUS_\w*ALLOC"
    # torch's allocator asserts while it writes its own message, if libcuda.so or NVML fails it.
    r"|(handle_\d|NVML_SUCCESS == .*) INTERNAL ASSERT FAILED"
)


def is_exhausted(error: BaseException) -> bool:
    """The compiler's errors quote the one that they wrap."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))
    )


def largest_that_fits(share: int, failed: int, attempt: Callable[[int], object]) -> int:
    """Tries each smaller divisor of `share`, a rank's part of the global batch. 0 if none."""
    for size in range(failed - 1, 0, -1):
        if share % size == 0:
            gc.collect()
            torch.cuda.empty_cache()
            try:
                attempt(size)
            except Exception as error:
                if not is_exhausted(error):
                    raise
            else:
                return size
    return 0
