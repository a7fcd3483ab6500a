# Owner(s): ["module: cuda"]

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from torch.testing._internal.common_utils import IS_LINUX, TestCase, run_tests

# Exit handlers run in reverse, so `close` comes last, as the autograd thread's does.
SCRIPT = """
import _ctypes, atexit, ctypes, sys

def close():
    _ctypes.dlclose(library._handle)
    print("loaded" if sys.argv[1] in open("/proc/self/maps").read() else "unloaded")

atexit.register(close)

import torch

library = ctypes.CDLL(sys.argv[1])
"""


@unittest.skipIf(not IS_LINUX, "NVRTC is pinned only on Linux")
class TestNvrtcPin(TestCase):
    def fate_of(self, name: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            # Any library that can be unloaded will do.
            library = Path(folder).resolve() / name
            shutil.copy(Path(torch.__file__).parent / "lib" / "libtorch_global_deps.so", library)
            command = [sys.executable, "-c", SCRIPT, str(library)]
            return subprocess.check_output(command, cwd=folder, text=True).split()[-1]

    def test_nvrtc_outlasts_its_last_close(self) -> None:
        self.assertEqual(self.fate_of("libnvrtc.so.12"), "loaded")

    def test_other_libraries_are_left_alone(self) -> None:
        self.assertEqual(self.fate_of("libother.so.12"), "unloaded")


if __name__ == "__main__":
    run_tests()
