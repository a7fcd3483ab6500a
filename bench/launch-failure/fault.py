"""The demo's task, with a simulator that dies once: of a `trap;` kernel, or of SIGKILL."""

import ctypes
import functools
import itertools
import signal
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fixed_scripts.common.jsonfile import Entry
from fixed_scripts.npe import demo
from fixed_scripts.npe.task import Task

# The driver compiles PTX itself, so no toolkit is needed.
PTX = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry die()
{
    trap;
    ret;
}
"""


def task(image: Entry, training: Entry, device: torch.device) -> Task:
    healthy = demo.task(image, training, device)
    if (injected := image.path.with_name("injected")).exists():
        return healthy
    kill = functools.partial(signal.raise_signal, signal.SIGKILL)
    die = trap(device) if device.type == "cuda" else kill
    steps = itertools.count(-1)  # the first call is the trial batch; then there is one a step

    def simulate(*parameters: Tensor) -> Tensor:
        images = healthy.simulate(*parameters)
        if (taken := next(steps)) == image["FAULT_AFTER"].count():
            injected.touch()
            print(f"the fault comes after step {taken}", flush=True)
            die()
        return images

    return replace(healthy, simulate=simulate)


def trap(device: torch.device) -> Callable[[], None]:
    """Loads the kernel, and gives the function that launches it."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise SystemExit(f"the fault cannot be injected: {name} gave status {status}")

    torch.ones(1, device=device).item()  # makes torch's context the driver's current one
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), PTX)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"die")

    def launch() -> None:
        # The host runs on meanwhile, and learns of the fault at its next sync, as in the report.
        torch.cuda._sleep(1_000_000_000)
        stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
        grid = block = (1, 1, 1)
        call("cuLaunchKernel", kernel, *grid, *block, 0, stream, None, None)

    return launch
