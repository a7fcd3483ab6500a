"""train_npe_model as a process: its exit status, its signals and its death."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fixed_scripts.npe import demo
from maisi_job import CPU_ONLY, assert_identical
from npe_job import Job
from toy import wait_until

KILLS = 20
ENDLESS = 10_000


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "job", epochs=ENDLESS)


def wait_for_a_step(job):
    wait_until(lambda: ", loss: " in job.log.read_text(), 120)


def workers_of(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def is_alive(pid):
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie's is empty
    return False


def test_the_demo_learns_more_than_the_prior_knows(tmp_path):
    command = [sys.executable, "-m", "fixed_scripts.train_npe_model", "--demo"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | CPU_ONLY, check=True)
    assert torch.load(tmp_path / "npe-demo/posterior.loss")[-1] < demo.PRIOR_LOSS - 0.3


def test_bad_input_exits_2_without_a_traceback(job):
    status, log = job.finish(simulation_batch_size=12)
    assert status == 2
    assert "`BATCH_SIZE` is 8, and must divide --simulation_batch_size" in log
    assert "Traceback" not in log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_to_the_whole_group_reach_the_workers_and_still_save(job, number):
    with job.running(n_workers=2, saving_freq=ENDLESS) as process:
        wait_until(job.saved_steps, 120)
        os.killpg(process.pid, signal.SIGUSR1)
        wait_until(lambda: len(job.saved_steps()) == 2, 120)
        os.killpg(process.pid, number)
        process.join(120)
        assert process.exitcode == 128 + number
    *_, saved, stopped = job.log.read_text().splitlines()
    assert f"{job.saved_steps()[-1]}.pt" in saved
    assert f"stopped by {number.name}" in stopped


def test_a_dead_worker_ends_the_run(job):
    with job.running(n_workers=1) as process:
        wait_for_a_step(job)
        os.kill(int(workers_of(process)[0]), signal.SIGKILL)
        process.join(120)
        assert process.exitcode == 1
    assert "DataLoader worker" in job.log.read_text()


def test_killed_at_random_it_ends_with_the_files_of_an_unbroken_run(job, tmp_path):
    def half_written():
        return [*job.estimator.parent.rglob("*.part")]

    chance, kills, during_a_save, workers = random.Random(0), 0, 0, []
    while kills < KILLS or during_a_save < 3:
        kills += 1
        flags = {"n_workers": chance.randrange(3), "checkpoint_seconds": chance.choice([0, 0.05])}
        with job.running(saving_freq=1, **flags) as process:
            wait_for_a_step(job)
            workers += workers_of(process)
            wait_until(lambda n=kills: max(job.saved_steps(), default=0) >= 12 * n, 120)
            time.sleep(chance.uniform(0, 0.1))
            while kills % 3 == 0 and not half_written():
                assert process.is_alive(), job.log.read_text()
        assert process.exitcode == -signal.SIGKILL
        during_a_save += bool(half_written())
    print(f"{during_a_save} of {kills} kills left a half-written file, by step {job.saved_steps()}")
    wait_until(lambda: not any(map(is_alive, workers)))

    unbroken, epochs = Job(tmp_path / "unbroken"), job.saved_steps()[-1] // 200 + 1
    for run in (job, unbroken):
        status, log = run.finish(epochs=epochs, saving_freq=1)
        assert status == 0, log
        assert ("resumed from" in log) == (run is job)
    for name in ["estimator", "loss", *(f"estimator_epoch={n}" for n in range(epochs))]:
        assert_identical(*(torch.load(run.estimator.with_name(name)) for run in (job, unbroken)))
    assert not half_written()
