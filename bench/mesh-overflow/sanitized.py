"""Runs the 17 million triangles under compute-sanitizer, which names the kernel at fault."""

import os
import shutil
import sys
from pathlib import Path

from torch.utils.cpp_extension import CUDA_HOME

import harness
import rendering

harness.start()
rendering.load_extension()  # so that the compiler does not run under the sanitizer
program = shutil.which("compute-sanitizer") or shutil.which(f"{CUDA_HOME}/bin/compute-sanitizer")
if not program:
    raise SystemExit("this check needs compute-sanitizer, from the CUDA toolkit, on PATH")

# Inside torch's cached blocks, a stray access would go unseen.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
options = ["--error-exitcode=1", "--print-limit=1", "--show-backtrace=device"]
script = str(Path(__file__).with_name("reproduce.py"))
os.execv(program, [program, *options, sys.executable, script, "17"])
