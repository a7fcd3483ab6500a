"""The script as a process: its exit status, its output, and its death under torchrun."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from maisi_job import CPU_ONLY, MODULE, Job, assert_identical, torchrun
from processes import demo_on_a_terminal, finish, ranks_of, running
from toy import wait_until

KILLS = 20


def test_the_demo_shows_a_bar_on_a_terminal_and_resumes_with_plain_lines(tmp_path):
    shown = demo_on_a_terminal(MODULE, tmp_path)
    assert "━" in shown
    assert "80/80" in shown

    command, env = [sys.executable, *MODULE, "--demo"], os.environ | CPU_ONLY
    again = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True
    )
    assert "at step 80 of 80" in again.stderr
    assert all(
        re.match(r"\[.*\]\[ INFO\]\(training\) - ", line) for line in again.stderr.splitlines()
    )


def test_bad_input_exits_2_without_a_traceback(job):
    status, log = finish(job, "--num_gpus", "4")
    assert status == 2
    assert "torchrun --nproc_per_node 4" in log
    assert "Traceback" not in log


def test_a_second_run_is_refused_and_sigterm_to_the_group_saves(tmp_path):
    job = Job(tmp_path, epochs=10_000)
    with running(job, start_new_session=True) as first:
        wait_until(job.checkpoints, 120)
        status, log = finish(job)
        assert status == 2
        assert "another run is still using" in log
        os.killpg(first.pid, signal.SIGTERM)
        assert first.wait(60) == 128 + signal.SIGTERM
    *_, saved, stopped = job.log.read_text().splitlines()
    assert str(job.checkpoints()[-1]) in saved
    assert "stopped by SIGTERM" in stopped


def test_after_a_device_fault_it_leaves_at_once_and_saves_nothing_more(job):
    """The fault is only its exception here; a real one needs a GPU."""
    script = (
        "import atexit, sys\n"
        "from fixed_scripts import diff_model_train\n"
        "from fixed_scripts.maisi.training import Training\n"
        "step = Training.take_step\n"
        "def faulty(self, batch):\n"
        "    if self.step == 4: raise RuntimeError('CUDA error: unspecified launch failure')\n"
        "    return step(self, batch)\n"
        "Training.take_step = faulty\n"
        "atexit.register(print, 'ordinary shutdown')\n"
        "sys.exit(diff_model_train.main())"
    )
    status, log = finish(job, entry=["-c", script])
    assert status == 1
    assert "nothing is saved from it" in log
    assert "ordinary shutdown" not in log
    assert [path.name for path in job.checkpoints()] == ["step-000000003.pt"]


def test_one_ranks_bad_input_and_one_ranks_signal_end_both(tmp_path):
    job = Job(tmp_path, epochs=10_000)
    whole = job.embedding.read_bytes()
    job.embedding.write_bytes(whole[:-200])
    status, log = finish(job, entry=torchrun())
    assert status != 0
    assert f"{job.embedding}: " in log

    job.embedding.write_bytes(whole)
    with running(job, "--num_gpus", "2", entry=torchrun()) as launcher:
        wait_until(job.checkpoints, 120)
        os.kill(ranks_of(launcher)[1], signal.SIGTERM)
        launcher.wait(60)
    assert "stopped by SIGTERM" in job.log.read_text()


@pytest.mark.registry
def test_two_ranks_killed_at_random_end_with_the_weights_of_an_unbroken_run(tmp_path):
    unbroken, job = (Job(tmp_path / name, epochs=100) for name in ("unbroken", "killed"))
    status, log = finish(unbroken, entry=torchrun())
    assert status == 0, log

    def half_written():
        return [*job.model_file.parent.rglob("*.part")]

    def is_writing(pid):
        with contextlib.suppress(OSError):
            return any(fd.readlink().suffix == ".part" for fd in Path(f"/proc/{pid}/fd").iterdir())

    chance, during_a_save = random.Random(0), 0
    launch = torchrun(f"--max-restarts={KILLS}")
    with running(job, "--checkpoint_seconds", "0.1", entry=launch) as launcher:
        for kill in range(KILLS):
            wait_until(lambda n=kill: job.log.read_text().count("2 rank(s) on cpu") > n, 120)
            time.sleep(chance.uniform(0, 0.3))
            ranks = ranks_of(launcher)
            victim = chance.choice(ranks)
            if kill % 3 == 0:
                while not (writers := [*filter(is_writing, ranks)]):
                    assert launcher.poll() is None
                victim = writers[0]
            os.kill(victim, signal.SIGKILL)
            time.sleep(0.05)
            during_a_save += kill % 3 == 0 and bool(half_written())
        assert launcher.wait(240) == 0, job.log.read_text()[-3000:]

    print(f"{during_a_save} of {KILLS} kills left a half-written file")
    assert during_a_save >= 2
    assert job.log.read_text().count("2 rank(s) on cpu") == KILLS + 1
    assert_identical(job.result(), unbroken.result())
    assert not half_written()
