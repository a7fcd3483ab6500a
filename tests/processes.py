"""Runs a script's job as a process."""

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

from maisi_job import CPU_ONLY


@contextlib.contextmanager
def running(job, *args, **options):
    process = job.start(*args, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(90)


def finish(job, *args, **options):
    with running(job, *args, **options) as process:
        return process.wait(600), job.log.read_text()


def ranks_of(launcher):
    tasks = Path(f"/proc/{launcher.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


def demo_on_a_terminal(module, folder):
    """What `--demo` shows there. It must succeed."""
    env = os.environ | CPU_ONLY | {"TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    shown = b""
    command = [sys.executable, *module, "--demo"]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    return shown.decode()
