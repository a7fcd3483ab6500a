"""A script that prints facts about the interpreter that runs it, as one line of JSON.

It runs under the user's interpreters, so it needs nothing but the standard library.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import runpy
import sys
import sysconfig
from pathlib import Path


def describe() -> "dict[str, object]":
    stdlib = Path(sysconfig.get_paths()["stdlib"]).resolve()
    search_path = [
        str(Path(entry).absolute())
        for entry in sys.path[1:]
        if Path(entry).is_dir() and Path(entry).resolve() not in (stdlib, stdlib / "lib-dynload")
    ]
    distributions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions(path=search_path):
        with contextlib.suppress(Exception):  # a broken environment is no reason to stop
            distributions.setdefault(distribution.metadata["Name"].lower(), distribution.version)

    torch_version = cuda_version = ""
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        built = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
        torch_version, cuda_version = built["__version__"], built.get("cuda") or ""
    return {
        "executable": sys.executable,
        "version": platform.python_version(),
        "search_path": search_path,
        "distributions": distributions,
        "torch": torch_version,
        "cuda": cuda_version,
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
