"""A hang gets its odd rank and line, and a slow job no alarm. Load can only delay a verdict."""

import signal
import sys

import pytest

from trainmend.watch.progress import PATIENCE, ROUNDS, Round, Streak
from watched import line_of, many_jobs, plain, slow, until, with_torch

KILLING = ("--hang-after", "1", "--kill-hung")


@pytest.mark.parametrize(
    ("name", "ranks", "odd"),
    [
        ("deadlock", 1, 0),
        ("sleeps", 4, 2),
        ("holds_the_gil", 2, 0),
        ("stopped", 3, 1),
        slow("spins_with_the_gil", 2, 1),
        slow("backtracks", 1, 0),
    ],
)
def test_a_hang_is_named_and_ended(watched, name, ranks, odd):
    watched.run(plain(name, ranks, odd), *KILLING)
    assert watched.verdict == ("hang", odd if ranks > 1 else None, line_of(name))
    assert watched.status == 124 and not watched.processes()
    assert watched.stderr.splitlines()[-1].startswith("trainmend: --kill-hung ended the job")


@pytest.mark.parametrize(
    ("name", "ranks", "odd", "launcher"),
    [
        slow("skips_collective", 3, 1, "fork"),
        slow("skips_collective", 2, 0, "torchrun"),
        slow("torch_stopped", 4, 3, "fork"),
        slow("stuck_worker", 2, 1, "fork"),
        slow("sleeps_with_a_heartbeat", 2, 1, "fork"),
    ],
)
def test_a_hang_among_torchs_ranks(watched, name, ranks, odd, launcher):
    watched.run(with_torch(name, ranks, odd, launcher), *KILLING)
    assert watched.verdict == ("hang", odd, line_of(name))
    assert not watched.report()["follow_on"] and not watched.processes()


@many_jobs
def test_a_node_whose_ranks_only_wait_gives_the_other_nodes_time(watched):
    code = "import socket\nours, theirs = socket.socketpair()\nours.recv(1)"
    (script := watched.folder / "waits.py").write_text(code)
    env = {"RANK": "1", "WORLD_SIZE": "2"}
    watched.run([sys.executable, script], "--hang-after", "0.5", "--kill-hung", env=env)
    assert watched.verdict == ("hang", None, f"{script}:3") and watched.report()["follow_on"]
    assert f"no progress for {0.5 * PATIENCE:g} s" in watched.stderr


def test_without_kill_hung_the_job_may_recover(watched):
    with watched.running(plain("waits_for_stdin"), *KILLING[:2]) as job:
        until((watched.folder / "trainmend-report/report.json").exists)
        assert watched.verdict == ("hang", None, line_of("waits_for_stdin"))
        assert watched.report()["status"] is None
        job.communicate(b"\n")
    assert job.returncode == 0 and watched.verdict is None


def test_a_hang_stays_the_verdict_when_a_scheduler_ends_it(watched):
    with watched.running(plain("stopped", 2, 1), *KILLING[:2]) as job:
        until((watched.folder / "trainmend-report/report.json").exists)
        job.terminate()
        job.communicate()
    assert job.returncode == -signal.SIGTERM
    assert watched.verdict == ("hang", 1, None) and not watched.processes()


@pytest.mark.parametrize(
    "command",
    [
        slow(plain("nothing", 4)),
        plain("survives_errors", 2, 1),
        slow(plain("computes_in_python", 2, 0)),
        plain("computes_in_one_call"),
        plain("saves_slowly", 3, 0),
        slow(plain("prints_slowly")),
        plain("steps_silently", 2, 1),
        slow(plain("computes_in_a_thread")),
        slow(plain("compiles", 2, 0)),
        slow(plain("reads_slowly")),
        slow(with_torch("healthy", 2, 0, "torchrun")),
    ],
    ids=lambda command: command[-2],
)
def test_a_healthy_job_raises_no_alarm(watched, command):
    watched.run(command, *KILLING, "--report", "trainmend-report", env={"SLOW_SECONDS": "3"})
    assert (watched.status, watched.verdict) == (0, None)
    assert "trainmend: " not in watched.stderr


def test_an_unclear_job_gets_longer_than_a_still_one():
    def first_alarm(rounds):
        streak = Streak()
        return next(
            (n for n, each in enumerate(rounds, 1) if streak.add(each) or streak.is_hang), None
        )

    assert first_alarm([Round.STILL] * 99) == ROUNDS
    assert first_alarm([Round.UNCLEAR] * 99) == ROUNDS * PATIENCE
    assert first_alarm([Round.STILL, Round.UNCLEAR] * 99) == ROUNDS * PATIENCE
    assert first_alarm(([Round.STILL] * (ROUNDS - 1) + [Round.MOVING]) * 99) is None
