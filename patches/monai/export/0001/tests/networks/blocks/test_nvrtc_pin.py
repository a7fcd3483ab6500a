from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from monai.utils import optional_import

_, has_einops = optional_import("einops")

# Exit handlers run in reverse, so `close` comes last, as the autograd thread's does.
SCRIPT = """
import _ctypes, atexit, ctypes, sys

def close():
    _ctypes.dlclose(library._handle)
    print("loaded" if sys.argv[1] in open("/proc/self/maps").read() else "unloaded")

atexit.register(close)

from monai.networks import blocks

getattr(blocks, sys.argv[2])(hidden_size=8, num_heads=2, use_flash_attention=True)
library = ctypes.CDLL(sys.argv[1])
"""


@unittest.skipUnless(sys.platform == "linux" and has_einops, "Requires Linux and einops")
class TestNvrtcPin(unittest.TestCase):
    def check_stays_loaded(self, block: str) -> None:
        with tempfile.TemporaryDirectory() as tempdir:
            # Any library that can be unloaded will do, under NVRTC's name.
            library = Path(tempdir).resolve() / "libnvrtc.so.12"
            shutil.copy(Path(torch.__file__).parent / "lib" / "libtorch_global_deps.so", library)
            command = [sys.executable, "-c", SCRIPT, str(library), block]
            self.assertEqual(subprocess.check_output(command, text=True).split()[-1], "loaded")

    def test_self_attention(self) -> None:
        self.check_stays_loaded("SABlock")

    def test_cross_attention(self) -> None:
        self.check_stays_loaded("CrossAttentionBlock")


if __name__ == "__main__":
    unittest.main()
