"""train_mlm as a process, on unpatched transformers: its exits, and its death under torchrun."""

import os
import random
import signal
import time

import pytest

from fixed_scripts import train_mlm
from maisi_job import assert_identical, torchrun
from mlm_job import MODULE, MlmJob
from processes import demo_on_a_terminal, ranks_of
from toy import wait_until

KILLS = 20


def forking_torchrun(*options):
    """torchrun with the imports done once, so that a restart takes a second."""
    imports = "import fixed_scripts.mlm.job, transformers.models.esm.modeling_esm"
    _, module, *flags = torchrun(*options, "--start-method=fork", "--run-path", entry=[])
    program = f"{imports}, gc, {module}; gc.freeze(); {module}.main()"
    return ["-c", program, *flags, train_mlm.__file__]


def test_the_demo_trains_and_shows_a_bar_on_a_terminal(tmp_path):
    shown = demo_on_a_terminal(MODULE, tmp_path)
    assert "━" in shown
    assert "200/200" in shown
    assert (tmp_path / "mlm-demo/model/model.safetensors").exists()


def test_a_second_run_exits_2_and_sigterm_to_the_group_saves(tmp_path):
    job = MlmJob(tmp_path, steps=10**6)
    workers = ["--dataloader_num_workers=1", "--dataloader_persistent_workers"]
    with job.running(*workers, start_new_session=True) as first:
        wait_until(lambda: "step 1/" in job.log.read_text(), 240)
        status, log = job.finish()
        assert status == 2
        assert "another run is still using" in log
        os.killpg(first.pid, signal.SIGTERM)
        assert first.wait(60) == 128 + signal.SIGTERM
    log = job.log.read_text()
    assert f"saved {job.output}/checkpoint-{job.saved_steps()[-1]}\n" in log
    assert "Traceback" not in log


@pytest.mark.registry
def test_two_ranks_killed_at_random_end_with_the_weights_of_an_unbroken_run(tmp_path):
    unbroken, job = (MlmJob(tmp_path / name, steps=200) for name in ("unbroken", "killed"))
    flags = ["--resize_embeddings", "--per_device_train_batch_size=2", "--do_eval"]
    unbroken.start_from_pretrained()
    job.start_from_pretrained()
    status, log = unbroken.finish(*flags, entry=torchrun(entry=MODULE))
    assert status == 0, log

    def starts():
        return job.log.read_text().count("2 rank(s) on cpu")

    def saves():
        return job.log.read_text().count("- saved ")

    def saving():
        return (job.output / "_saving").exists()

    chance, during_a_save = random.Random(0), 0
    launch = forking_torchrun(f"--max-restarts={KILLS}")
    with job.running(*flags, "--save_steps=4", "--save_total_limit=1", entry=launch) as launcher:
        for kill in range(KILLS):
            wait_until(lambda n=kill: starts() > n or launcher.poll() is not None, 240)
            assert launcher.poll() is None, job.log.read_text()[-3000:]
            victim = chance.choice(ranks_of(launcher))
            if kill % 2:  # on a busy machine, time alone would never get past the first steps
                before = saves()
                wait_until(lambda n=before: saves() > n, 240)
            time.sleep(chance.uniform(0, 0.05))
            while kill % 3 == 0 and not saving():
                assert launcher.poll() is None
                time.sleep(0.001)
            os.kill(victim, signal.SIGKILL)
            time.sleep(0.05)
            during_a_save += saving()
        assert launcher.wait(600) == 0, job.log.read_text()[-3000:]

    print(f"{during_a_save} of {KILLS} kills left a half-written checkpoint")
    assert during_a_save >= 2
    assert starts() == KILLS + 1
    assert "damaged" not in job.log.read_text()
    assert job.log.read_text().count("resuming from") >= 5
    assert_identical(job.weights(), unbroken.weights())
    assert job.metrics()["eval_loss"] == unbroken.metrics()["eval_loss"]
    assert not saving()
