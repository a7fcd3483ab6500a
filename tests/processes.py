"""Runs a script's job as a process."""

import contextlib
from pathlib import Path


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
        return process.wait(240), job.log.read_text()


def ranks_of(launcher):
    tasks = Path(f"/proc/{launcher.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
