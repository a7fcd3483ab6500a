"""Real jobs with a fault each: the verdict has the right family, rank and line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from crash_logs import diagnosis_of
from trainmend.watch import oom, stacks
from watched import JOBS, line_of, many_jobs, plain, slow, with_torch

COUNTS_OOM_KILLS = oom.find_counter(Path("/proc/self/cgroup").read_text()) is not None
SIGKILL = "terminated" if COUNTS_OOM_KILLS else "host-oom"


@pytest.mark.parametrize(
    ("name", "ranks", "odd", "family", "line"),
    [
        slow("exception", 1, 0, "script-error", "exception"),
        ("exception", 4, 2, "script-error", "exception"),
        ("exception_then_slow_exit", 3, 1, "script-error", "exception_then_slow_exit"),
        ("own_hook", 2, 1, "script-error", "own_hook"),
        ("caught_and_printed", 1, 0, "script-error", "caught_and_printed"),
        ("caught_and_printed", 3, 1, "script-error", "caught_and_printed"),
        ("failed_helper_then_exception", 2, 1, "script-error", "failed_helper_then_exception"),
        slow("missing_module", 2, 0, "missing-module", "missing_module"),
        slow("segfault", 1, 0, "native-crash", "segfault"),
        ("segfault", 4, 3, "native-crash", "segfault"),
        ("segfault_in_native_thread", 2, 1, "native-crash", "native_thread"),
        slow("abort", 2, 0, "native-crash", "abort"),
        slow("killed", 1, 0, SIGKILL, None),
        ("killed", 3, 2, SIGKILL, None),
        ("terminated", 3, 1, "terminated", "terminated"),
        ("silent_exit", 3, 2, "script-error", None),
        ("open_files", 2, 1, "open-files", "open_files"),
        slow("refused_memory", 2, 1, "host-oom", "refused_memory"),
    ],
)
def test_a_fault_without_torch(watched, name, ranks, odd, family, line):
    watched.run(plain(name, ranks, odd))
    assert watched.verdict == (family, odd if ranks > 1 else None, line and line_of(line))
    assert f"trainmend: {family} (" in watched.stderr
    if family in ("native-crash", "terminated"):  # only the verdict shows these in the log
        assert diagnosis_of(watched.stderr).family == family
    assert "FAULTHANDLER" not in watched.stderr and "trainmend run -- " not in watched.stderr
    assert watched.status and not watched.report()["follow_on"] and not watched.processes()


@pytest.mark.parametrize(
    ("name", "ranks", "odd", "launcher", "family"),
    [
        ("shape", 3, 2, "fork", "shape-mismatch"),
        slow("shape", 2, 1, "torchrun", "shape-mismatch"),
        slow("devices", 1, 0, "", "device-mismatch"),
        slow("batch_of_one", 2, 1, "spawn", "batch-of-one"),
        slow("in_place", 4, 3, "fork", "inplace-autograd"),
        slow("torn_checkpoint", 2, 0, "fork", ("bad-checkpoint", "torn-checkpoint")),
        slow("guarded_nan", 1, 0, "", "non-finite"),
        slow("guarded_id", 1, 0, "", "token-range"),
        slow("torch_segfault", 4, 2, "fork", "native-crash"),
        slow("torch_segfault", 2, 1, "torchrun", "native-crash"),
        slow("torch_killed", 2, 1, "torchrun", SIGKILL),
        slow("killed_worker", 2, 1, "fork", "worker-died"),
        slow("times_out", 3, 1, "fork", "collective-timeout"),
    ],
)
def test_a_fault_with_torch(watched, name, ranks, odd, launcher, family):
    found, *place = watched.run(with_torch(name, ranks, odd, launcher)).verdict
    assert found in (family if isinstance(family, tuple) else [family])
    assert place == [odd if ranks > 1 else None, None if name == "torch_killed" else line_of(name)]
    assert watched.report()["versions"]["torch"] and not watched.processes()


@pytest.mark.parametrize(("name", "family"), [("killed", SIGKILL), ("terminated", "terminated")])
def test_a_kernel_that_keeps_no_status_still_gives_the_rank(watched, name, family):
    old = (
        "import os, sys; from trainmend import cli; del os.pidfd_open; exit(cli.main(sys.argv[4:]))"
    )
    ranks = 'RANK=0 "$@" & RANK=1 "$@"; wait; exit 1'
    watched.run(["sh", "-c", ranks, "sh", *plain(name, odd=1)], before=[sys.executable, "-c", old])
    assert watched.verdict[:2] == (family, 1)


@many_jobs
def test_under_accelerate_the_script_is_blamed_and_not_its_launcher(watched):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", JOBS / "plain_job.py"]
    assert watched.run([*launch, "segfault", 0]).verdict == (
        "native-crash",
        None,
        line_of("segfault"),
    )


@many_jobs
def test_after_torchruns_restart_the_last_attempt_counts(watched):
    script = 'set -- segfault exception; shift $TORCHELASTIC_RESTART_COUNT; "$PYTHON" "$0" $1 0'
    torchrun = [*with_torch("", 2, launcher="torchrun")[:5], "--max-restarts=1", "--no-python"]
    watched.run(
        [*torchrun, "sh", "-c", script, JOBS / "plain_job.py"], env={"PYTHON": sys.executable}
    )
    assert watched.verdict == ("script-error", 0, line_of("exception"))


def test_a_rank_that_finishes_early_is_named(watched):
    assert watched.run(plain("early_finish", 2, 1)).verdict[:2] == ("rank-mismatch", 1)


@pytest.mark.parametrize(
    "script",
    [
        '"$0" -c "import absent" || true; "$0" "$1" exception 0',
        '"$0" "$1" exception 0; status=$?; "$0" -c pass; exit $status',
        '"$0" "$1" segfault 0 || "$0" "$1" exception 0',
        'PYTHONPATH= "$0" "$1" exception 0',
    ],
    ids=["after a probe", "before a last step", "restarted", "without the agent"],
)
def test_in_a_shell_script_the_failure_that_ended_it_is_found(watched, script):
    watched.run(["sh", "-c", script, sys.executable, JOBS / "plain_job.py"])
    assert watched.verdict == ("script-error", None, line_of("exception"))


def test_a_job_that_is_not_python_is_judged_by_its_status(watched):
    assert watched.run(["sh", "-c", "sh -c 'kill -SEGV $$'; exit $?"]).verdict[0] == "native-crash"
    assert watched.run(["sh", "-c", "exit 3"]).verdict == ("script-error", None, None)


def test_the_agent_needs_only_a_bare_python_3_10(watched):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    if not (python := next(pyenv.glob("versions/3.10*/bin/python"), None)):
        pytest.skip("needs pyenv's Python 3.10")
    watched.run(plain("segfault", 2, 1, python))
    assert watched.verdict == ("native-crash", 1, line_of("segfault"))
    assert watched.report()["versions"]["python"].startswith("3.10.")


def test_the_nodes_of_a_job_share_one_folder_and_the_cause_leads(watched):
    follower = "print(flush=True); input(); raise RuntimeError('Connection closed by peer')"
    with watched.running([sys.executable, "-c", follower], env={"RANK": "0"}) as node:
        node.stdout.readline()
        watched.run(plain("exception", odd=8), env={"RANK": "8"})
        node.communicate(b"\n")
    assert watched.verdict == ("script-error", 8, line_of("exception"))
    nodes = (watched.folder / "trainmend-report/nodes").iterdir()
    assert sorted(json.loads(path.read_text())["follow_on"] for path in nodes) == [False, True]
    explain = [sys.executable, "-m", "trainmend", "explain", "--json", "trainmend-report"]
    explained = json.loads(subprocess.run(explain, cwd=watched.folder, capture_output=True).stdout)
    assert explained["diagnosis"] == watched.report()["diagnosis"]
    assert watched.run(["true"]).verdict is None


def test_a_full_disk_is_named_though_the_report_is_on_it(watched):
    (watched.folder / "small").mkdir()
    mount = 'mount -t tmpfs -o size=64k none small && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.call([*private, "true"], cwd=watched.folder):
        pytest.skip("needs a mount namespace of its own")
    watched.run(plain("much_disk", 2, 1), "--report", "small/report", before=private)
    assert watched.status == 1
    told = watched.stderr.partition("trainmend: disk-full")[2]
    for part in ("rank 1", line_of("much_disk"), "could not write the report"):
        assert part in told


@pytest.fixture
def small_cgroup():
    """Inside our own, so that every limit on us still holds."""
    counter = oom.find_counter(Path("/proc/self/cgroup").read_text())
    if not (
        counter and counter.name == "memory.oom_control" and os.access(counter.parent, os.W_OK)
    ):
        pytest.skip("needs a version 1 memory cgroup that it may divide")
    (group := counter.with_name(f"trainmend-test-{os.getpid()}")).mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(160 * 2**20))
        (group / "memory.swappiness").write_text("0")
        yield group
    finally:
        group.rmdir()


@many_jobs
def test_the_oom_killer_is_told_from_another_sigkill(small_cgroup, watched):
    inside = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', small_cgroup]
    assert watched.run(plain("much_memory", 3, 1), before=inside).verdict == ("host-oom", 1, None)
    assert watched.report()["diagnosis"]["confidence"] == "certain"
    assert watched.run(plain("killed", 3, 1), before=inside).verdict == ("terminated", 1, None)


@pytest.mark.parametrize(
    ("innermost", "expected"),
    [("/job/train.py", True), ("/usr/lib/python3.11/traceback.py", False)],
)
def test_a_forked_rank_is_not_at_its_parents_line(innermost, expected):
    files = innermost, "/usr/lib/python3.11/multiprocessing/process.py", "/job/train.py"
    assert stacks.in_users_code(stacks.from_rows((file, 1, "f") for file in files)) == expected
