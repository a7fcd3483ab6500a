"""Saves that fail midway over a good file. The original does not get past the first.

They fail by a file size limit and, where this process may mount one, on a full tmpfs.
"""

import functools
import io
import itertools
import os
import shutil
import signal
from pathlib import Path
from typing import Any

import disks
import torch

import harness

harness.start()
OLD, NEW = torch.arange(50_000.0), [torch.ones(200_000), torch.ones(200_000)]
failures = 0


class Interrupting:
    def __reduce__(self) -> Any:
        signal.raise_signal(signal.SIGINT)


class InterruptedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if len(data) > 100_000:
            raise KeyboardInterrupt
        return super().write(data)


def failing_save(value: object, name: str | Path, limit: int = 2**30, zipped: bool = True) -> str:
    """Returns the error, having checked that the folder is as it was."""
    global failures
    path, save = Path(name), functools.partial(torch.save, _use_new_zipfile_serialization=zipped)
    save(OLD, name)

    def state() -> object:
        return path.read_bytes(), sorted(path.resolve().parent.iterdir())

    before = state()
    try:
        with disks.size_limit(limit):
            save(value, name)
    except BaseException as error:
        if state() != before:
            print("the old file is gone")
            raise
        failures += 1
        return f"{type(error).__name__}: {error}"
    raise AssertionError(f"the save to {name} did not fail")


signal.signal(signal.SIGINT, signal.default_int_handler)
print(failing_save(NEW, "model.pt", limit=500_000))

Path("données").mkdir()
Path("link.pt").symlink_to("model.pt")
names: list[str | Path] = [
    "model.pt",
    Path("model.pt").absolute(),
    "模型.pt",
    "données/a",
    "link.pt",
]
for name, zipped in itertools.product(names, (True, False)):
    torch.save(NEW, name, _use_new_zipfile_serialization=zipped)
    for limit in (0, 500_000):
        assert "File too large" in failing_save(NEW, name, limit, zipped)
    # torch 2.11 takes a short last write for a whole one, so there is no cause to name.
    error = failing_save(NEW, name, Path(name).stat().st_size - 10, zipped)
    assert "File too large" in error or "was cut short" in error
    assert "pickle" in failing_save([NEW, (n for n in "")], name, zipped=zipped)
    assert failing_save([NEW, Interrupting()], name, zipped=zipped) == "KeyboardInterrupt: "

os.chdir("données")
assert "File too large" in failing_save(NEW, "plain.pt", limit=500_000)

try:
    torch.save(NEW, InterruptedFile())
except KeyboardInterrupt:
    print("an interrupt while writing stays an interrupt")
else:
    raise AssertionError("the interrupt was lost")

if disks.own_mounts():
    disk = disks.small_disk("small", 2**20)
    for name, zipped in itertools.product(("model.pt", "模型.pt"), (True, False)):
        assert "No space left on device" in failing_save(NEW, disk / name, zipped=zipped)
        (disk / name).unlink()
        assert shutil.disk_usage(disk).used == 0
    # With no room even for a folder.
    disk = disks.small_disk("crammed", 2**20, inodes=2)
    assert "No space left on device" in failing_save(NEW, disk / "model.pt")

print(f"the old file survived {failures} failed saves")
