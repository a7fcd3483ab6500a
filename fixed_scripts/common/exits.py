"""How a script starts and ends: its log, its exit status, and no hang on the way out."""

import faulthandler
import logging
import os
import re
import signal
import sys
from collections.abc import Callable

import torch.distributed as dist

from fixed_scripts.common.errors import InputError, Stopped, TrainingError
from fixed_scripts.common.nvrtc_pin import pin_nvrtc_at_exit
from fixed_scripts.common.ranks import Ranks

GRACE_SECONDS = 20

logger = logging.getLogger("training")

_DEVICE_FAULT = re.compile(r"CUDA error|CUBLAS_STATUS_|CUDNN_STATUS_|NCCL (error|communicator)")


def run(train: Callable[[Ranks], None]) -> int:
    """Calls `train` on this rank, and gives the exit status."""
    pin_nvrtc_at_exit()
    _start_logging()
    try:
        train(Ranks.join())
    except (Stopped, KeyboardInterrupt) as stop:
        number = getattr(stop, "signal_number", signal.SIGINT)
        logger.warning("stopped by %s; the same command resumes", signal.Signals(number).name)
        status = 128 + number
    except (InputError, TrainingError) as error:
        logger.error("%s", error)
        status = 2 if isinstance(error, InputError) else 1
    except Exception as error:
        logger.exception("training failed; the same command resumes from the last checkpoint")
        if _DEVICE_FAULT.search(str(error)):
            logger.error("the CUDA context may be dead, so nothing is saved from it")
            _leave_now()
        status = 1
    else:
        status = 0

    if dist.is_initialized():
        # Closing the group waits for ranks that may be stuck in a collective.
        faulthandler.dump_traceback_later(GRACE_SECONDS if status else 600, exit=True)
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
    return status


def _leave_now() -> None:
    """Freeing tensors or closing NCCL on a dead context can hang, and would delay the restart."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(1)


class _CurrentStderr(logging.Handler):
    """Looks stderr up each time, since the progress bar takes it over while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{self.format(record)}\n")
        except (OSError, ValueError):  # a full disk under the log must not end the run
            self.handleError(record)


def _start_logging() -> None:
    rank = int(os.environ.get("RANK", 0))
    prefix = f"[rank {rank}] " if rank else ""
    logging.basicConfig(
        format=f"[%(asctime)s.%(msecs)03d][%(levelname)5s](%(name)s) - {prefix}%(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[_CurrentStderr()],
    )
    logger.setLevel(logging.ERROR if rank else logging.INFO)
