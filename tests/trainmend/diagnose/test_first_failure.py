"""Of all that a job prints as it dies, the failure that began it is the one named."""

import itertools
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import crash_logs as logs
from crash_logs import cases_of, diagnosis_of, explain, on_rank
from trainmend import cli
from trainmend.diagnose import facts, verdict
from trainmend.diagnose import logs as log_files

LIBRARY = "/env/lib/python3.12/site-packages"
SHAPES = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x4 and 3x2)"
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"


def raised(error, line=7, outermost="<module>", inside="torch/nn/linear.py"):
    return (
        "Traceback (most recent call last):\n"
        f'  File "/job/train.py", line {line}, in {outermost}\n    step()\n'
        f'  File "{LIBRARY}/{inside}", line 9, in forward\n    raise ValueError("Error: no")\n'
        f"{error}\n"
    )


def steps(count=5, start=0):
    return "".join(f"step {step} loss 1.5\n" for step in range(start, start + count))


def torchrun(status, rank=1, time="06:07:08"):
    """One node of several, whose ranks start at 8."""
    stamp = f"0405 {time}.100000 11 api.py:9]"
    return (
        f"W{stamp} Sending process 12 closing signal SIGTERM\n"
        f"E{stamp} failed (exitcode: {status}) local_rank: {rank % 8} (pid: 13) of binary: python\n"
        "Traceback (most recent call last):\n"
        f'  File "{LIBRARY}/torch/distributed/run.py", line 9, in <module>\n    main()\n'
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        f"{'=' * 40}\ntrain.py FAILED\nFailures:\n[1]:\n"
        f"  rank      : {rank - 1} (local_rank: {rank % 8 - 1})\n  exitcode  : -9 (pid: 12)\n"
        "Root Cause (first observed failure):\n[0]:\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {status} (pid: 13)\n"
        f"{'=' * 40}\n"
    )


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def interleaved(*texts):
    rows = itertools.zip_longest(*(text.splitlines(keepends=True) for text in texts), fillvalue="")
    return "".join(itertools.chain(*rows))


PEER = raised("RuntimeError: [pair.cc:5] Connection closed by peer [::1]:9", 30)
WATCHDOG = "[rank0]:[E405 06:07:01.5 NCCL.cpp:6] Watchdog caught collective operation timeout\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 5 ON a CANCELLED AT 7 DUE TO TIME LIMIT ***\n"
WORKER = raised("RuntimeError: DataLoader worker (pid(s) 5) exited unexpectedly")
SEGFAULT = (
    "Fatal Python error: Segmentation fault\n\nThread 0x01 (most recent call first):\n"
    '  File "/job/monitor.py", line 3 in poll\n\nCurrent thread 0x02 (most recent call first):\n'
    f'  File "{LIBRARY}/cv2/a.py", line 9 in read\n  File "/job/train.py", line 7 in load\n'
    '  File "/job/train.py", line 50 in <module>\n'
)
NOTEBOOK = f"""RuntimeError          Traceback (most recent call last)
Cell In[4], line 7
----> 7 step()

File {LIBRARY}/torch/nn/linear.py:9, in Linear.forward(self, x)
      8 except KeyError: pass
----> 9 return linear(x)

{SHAPES}
"""
OLDER_NOTEBOOK = f"""RuntimeError          Traceback (most recent call last)
<ipython-input-4-9f> in <module>()
----> 2 main()

/job/train.py in main()
      6     for batch in loader:
----> 7         step()

{SHAPES}
"""

# The log, its family, its rank, and the line of train.py.
JOBS = {
    "a peer's error comes first": (
        on_rank(0, PEER) + on_rank(1, raised(SHAPES)) + torchrun(1),
        "shape-mismatch",
        1,
        7,
    ),
    "ranks print by turns": (
        interleaved(on_rank(0, PEER), on_rank(1, raised(SHAPES))),
        "shape-mismatch",
        1,
        7,
    ),
    "only the summary has the rank": (raised(SHAPES) + torchrun(1, rank=9), "shape-mismatch", 9, 7),
    "a killed rank": (on_rank(8, PEER) + torchrun(-9, rank=9), "host-oom", 9, None),
    "a rank that left without a word": (on_rank(0, PEER) + torchrun(3), "script-error", 1, None),
    "a rank that aborted": (on_rank(0, PEER) + torchrun(-6), "native-crash", 1, None),
    "a segfault": (SEGFAULT + on_rank(0, PEER) + torchrun(-11), "native-crash", 1, 7),
    "the watchdog's abort": (WATCHDOG + torchrun(-6), "collective-timeout", None, None),
    "a stall until the time limit": (WATCHDOG + TIME_LIMIT, "collective-timeout", None, None),
    "the time limit": (steps() + TIME_LIMIT + WORKER, "terminated", None, None),
    "an error after others' time-outs": (
        WATCHDOG + on_rank(5, raised("KeyError: 3")),
        "script-error",
        5,
        7,
    ),
    "all this node saw was a peer go": (
        on_rank(9, PEER) + torchrun(1, rank=9),
        "network",
        None,
        30,
    ),
    "a worker, and Slurm says why": (
        WORKER + "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0\n",
        "host-oom",
        None,
        None,
    ),
    "a worker, and then tidying up": (WORKER + raised("KeyError: 3", 90), "worker-died", None, 7),
    "Lightning kills itself": (
        on_rank(1, raised(CUBLAS))
        + "[rank: 1] Child process with PID 5 terminated with code 1.\nKilled\n",
        "kernel-fault",
        1,
        7,
    ),
    "a kernel's assertion, printed late": (
        on_rank(2, raised(CUBLAS)) + logs.assertion("bce", "input_val >= zero && input_val <= one"),
        "non-finite",
        2,
        7,
    ),
    "NCCL's warning says why": (
        "a:1:2 [0] NCCL WARN Cuda failure 2 'out of memory'\n"
        + raised("RuntimeError: NCCL error in: a.cpp:9, unhandled cuda error"),
        "gpu-oom",
        None,
        7,
    ),
    "accelerate": (
        raised(SHAPES)
        + raised(
            "subprocess.CalledProcessError: Command '[]' returned non-zero exit status 1.",
            90,
            inside="accelerate/commands/launch.py",
        ),
        "shape-mismatch",
        None,
        7,
    ),
    "accelerate on Windows": (
        "subprocess.CalledProcessError: Command '[]' returned non-zero exit status 3221225477.\n",
        "native-crash",
        None,
        None,
    ),
    "deepspeed": (
        "[2031-04-05 06:07:08,100] [ERROR] [launch.py:3] ['python'] exits with return code = -9\n",
        "host-oom",
        None,
        None,
    ),
    "mpirun": (
        prefixed("[1,0]<stderr>:", PEER)
        + "mpirun noticed that process rank 3 with PID 5 on node a exited on signal 11.\n",
        "native-crash",
        3,
        None,
    ),
    "srun": (
        prefixed("0: ", PEER) + "srun: error: a1: task 6: Out Of Memory\n",
        "host-oom",
        6,
        None,
    ),
    "a shell": (
        steps() + "job.sh: line 4:  5 Killed      python train.py\n",
        "host-oom",
        None,
        None,
    ),
    "the driver's log": (
        "kernel: NVRM: Xid (PCI:0000:17:00): 48, pid=5, DBE\n",
        "gpu-hardware",
        None,
        None,
    ),
    "mp.spawn": (
        "W0405 06:07:08.1 1 spawn.py:1] Terminating process 5\n"
        + raised("torch.multiprocessing.spawn.ProcessRaisedException: ", 90)
        + "\n-- Process 2 terminated with the following error:\n"
        + raised(SHAPES),
        "shape-mismatch",
        2,
        7,
    ),
    "Ray": (
        raised("ray.exceptions.RayTaskError(RuntimeError): ray::Worker.run() (pid=5)", 90)
        + raised(SHAPES).partition("\n")[2],
        "shape-mismatch",
        None,
        7,
    ),
    "DataParallel": (
        raised("RuntimeError: Caught RuntimeError in replica 1 on device 1.", 90)
        + "Original "
        + raised(SHAPES),
        "shape-mismatch",
        None,
        7,
    ),
    "a cause": (
        raised(logs.OOM) + CAUSED + raised("RuntimeError: the step failed", 90),
        "gpu-oom",
        None,
        7,
    ),
    "a failure while tidying up": (
        raised("KeyError: 3") + HANDLING + raised("NameError: x", 90),
        "script-error",
        None,
        7,
    ),
    "a failure in a fallback": (
        raised("KeyError: 3", 90) + HANDLING + raised(logs.OOM),
        "gpu-oom",
        None,
        7,
    ),
    "by time, not by place": (
        prefixed("2031-04-05T06:07:09Z ", on_rank(0, raised(logs.OOM, 90)))
        + prefixed("2031-04-05T06:07:08Z ", on_rank(1, raised(SHAPES))),
        "shape-mismatch",
        1,
        7,
    ),
    "through a logger": (
        prefixed("2031-04-05 06:07:08 | ERROR | stderr | ", raised(SHAPES)),
        "shape-mismatch",
        None,
        7,
    ),
    "after a progress bar": (
        " 9%| | 9/99 [00:09<01:30, 1it/s]" + on_rank(1, raised(SHAPES)),
        "shape-mismatch",
        1,
        7,
    ),
    "pasted as one line": (" ".join(raised(SHAPES).split()), "shape-mismatch", None, 7),
    "two ranks with no prefix": (
        interleaved(raised(SHAPES), raised(SHAPES)),
        "shape-mismatch",
        None,
        7,
    ),
    "a message of a megabyte": (
        raised("RuntimeError: Missing key(s) in state_dict: " + "a.b, " * 99_999),
        "bad-checkpoint",
        None,
        7,
    ),
    "an older notebook": (OLDER_NOTEBOOK, "shape-mismatch", None, 7),
    "after one that was survived": (
        raised(logs.OOM, 90, "probe") + steps() + raised(SHAPES),
        "shape-mismatch",
        None,
        7,
    ),
    "the others went on for a while": (
        raised(SHAPES) + steps() + WATCHDOG,
        "shape-mismatch",
        None,
        7,
    ),
    "bars that are drawn once more": (
        raised(SHAPES) + "9%| | 9/99 [00:09<01:30]\n" * 8,
        "shape-mismatch",
        None,
        7,
    ),
    "a message that was only logged": (
        steps() + "ERROR stopping: CUDA out of memory.\n",
        "gpu-oom",
        None,
        None,
    ),
    "an unknown error that was only logged": (
        steps() + "[ERROR] giving up\n",
        "script-error",
        None,
        None,
    ),
    "a shell script that goes on": (
        raised(SHAPES) + "Training completed.\n",
        "shape-mismatch",
        None,
        7,
    ),
    "a log that was cut short": (steps() + raised(""), "script-error", None, 7),
    "a loss that stays NaN": (
        steps() + "step 6 loss nan\nstep 7 loss nan\n",
        "non-finite",
        None,
        None,
    ),
}

HEALTHY = [
    steps(),
    "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n" + steps(),
    "WARNING: CUDA out of memory, so the batch is halved\n",
    "[W socket.cpp:4] The server socket has failed to listen (Address already in use).\n",
    raised(logs.OOM) + steps(),
    raised(logs.missing("amp_C"), outermost="fused") + steps(1) + "Training completed.\n",
    "WARNING: retrying\n" + raised("TimeoutError: slow", outermost="fetch") + steps(1),
    steps() + "Exception ignored in: <function __del__>\n" + raised("AssertionError: no child"),
    prefixed("W0405 06:07:08.1 1 convert_frame.py:1] ", raised(SHAPES)),
    "step 1 loss nan\n" + steps(),
    "ERROR: a shard is missing\n" + steps() + "Training completed.\nERROR: the upload failed\n",
    steps() + "{'loss': 1.5, 'grad_norm': inf, 'epoch': 1.0}\n",
    "ReconstructionError: 0.31\nKilled neurons: 4\nProcess finished with exit code 0\n",
]


@pytest.mark.parametrize("job", JOBS)
def test_the_first_failure_is_named_with_its_rank_and_line(job):
    text, family, rank, line = JOBS[job]
    found = diagnosis_of(text)
    assert (found.family, found.rank, found.where) == (
        family,
        rank,
        line and f"/job/train.py:{line}",
    )


def test_a_notebooks_cell_is_the_users_code():
    found = diagnosis_of(NOTEBOOK)
    assert (found.family, found.where, found.text) == ("shape-mismatch", "In[4]:7", SHAPES)


@pytest.mark.parametrize("text", HEALTHY, ids=range(len(HEALTHY)))
def test_a_healthy_log_gets_no_diagnosis(text):
    assert diagnosis_of(text) is None


def test_it_is_not_certain_when_another_log_may_hold_an_earlier_failure():
    assert diagnosis_of(raised(logs.OOM), PEER).confidence == "certain"
    assert diagnosis_of(raised(logs.OOM), raised(SHAPES)).confidence == "likely"


def test_a_failure_is_found_however_much_follows(monkeypatch):
    monkeypatch.setattr(log_files, "BLOCK_BYTES", 2**12)
    monkeypatch.setattr("trainmend.diagnose.scan._END_BYTES", 2**10)
    monkeypatch.setattr("trainmend.diagnose.scan._OVERLAP_BYTES", 2**10)
    for before in range(440, 460, 3):  # the traceback straddles two blocks for some
        waiting = "".join(on_rank(rank, PEER) for rank in range(4, 99))
        found = diagnosis_of(steps(before) + on_rank(3, raised(SHAPES)) + waiting)
        assert (found.text, found.rank, found.where) == (SHAPES, 3, "/job/train.py:7")


LINES = sorted({line[:300] for text, *_ in JOBS.values() for line in text.splitlines()})


@given(
    st.lists(st.sampled_from(LINES) | st.text(max_size=9), max_size=30), st.sampled_from("\n\r ")
)
def test_any_lines_in_any_order_can_be_read(lines, between):
    found = diagnosis_of(between.join(lines))
    assert found is None or (found.text.isprintable() and found.cause and found.next)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("ranks", [4, 64])
def test_a_case_is_found_however_many_ranks_print_by_turns(write, ranks):
    text = logs.traceback(logs.ATTENTION, *[logs.DROPOUT] * 6, error=logs.OOM)
    report = explain(write("a.log", interleaved(*(on_rank(rank, text) for rank in range(ranks)))))
    assert report["diagnosis"]["family"] == "attention-memory"


def test_another_ranks_frames_are_no_evidence(write):
    waiting = on_rank(0, logs.traceback(logs.ATTENTION, error=logs.TIMEOUT))
    report = explain(write("a.log", waiting + on_rank(1, raised(logs.OOM))))
    assert (report["diagnosis"]["family"], report["matches"]) == ("gpu-oom", [])


def test_hundreds_of_time_outs_do_not_hide_their_cause(write):
    waiting = logs.traceback(logs.LAMPE, error=logs.TIMEOUT)
    text = "".join(on_rank(rank, waiting) for rank in range(600))
    report = explain(write("a.log", text + on_rank(600, raised("KeyError: 3"))))
    assert (report["diagnosis"]["rank"], report["first_error"]["rank"]) == (600, 600)
    assert report["matches"] == []


def test_unused_parameters_are_no_follow_on(write):
    error = "RuntimeError: Expected to have finished reduction in the prior iteration"
    report = explain(write("a.log", raised(error)))
    assert (report["diagnosis"]["family"], report["follow_on"]) == ("unused-parameters", [])


def test_a_case_does_not_take_the_diagnosis_from_an_earlier_failure(write):
    report = explain(write("a.log", on_rank(1, raised(SHAPES)) + on_rank(0, raised(logs.LAUNCH))))
    assert (report["diagnosis"]["family"], cases_of(report)) == (
        "shape-mismatch",
        ["launch-failure"],
    )


@pytest.mark.parametrize(
    ("rule", "family", "retry"),
    [
        ("", "empty-mean", False),
        ('retry = "yes"', "empty-mean", True),
        ("fallback = true", "shape-mismatch", False),
    ],
)
def test_a_new_case_claims_a_familys_logs_with_its_own_file(
    toy, write, monkeypatch, rule, family, retry
):
    monkeypatch.setenv("TRAINMEND_ROOT", str(toy.root))
    (toy.case / "signatures.toml").write_text(
        'format = 1\ncause = "Ours."\nnext = ["true"]\n[clues]\nshapes = ["mat1 and mat2"]\n'
        f'[[rule]]\nshows = ["shapes"]\nconfidence = "likely"\n{rule}'
    )
    found = explain(write("a.log", on_rank(2, raised(SHAPES))))["diagnosis"]
    assert (found["family"], found["retry"]) == (family, retry)
    assert (found["rank"], found["where"]) == (2, "/job/train.py:7")


@pytest.mark.parametrize("stamped", [True, False])
def test_the_order_of_the_files_changes_nothing(write, stamped):
    texts = [
        on_rank(1, PEER) + torchrun(1, 1, "06:07:01"),
        on_rank(9, raised(logs.LAUNCH)) + torchrun(1, 9, "06:07:09") * stamped,
        on_rank(17, raised(logs.OOM)) + torchrun(1, 17, "06:07:30") * stamped,
        on_rank(25, raised(SHAPES)) + torchrun(1, 25, "06:07:05") * stamped,
    ]
    paths = [write(f"node{8 + number}.log", text) for number, text in enumerate(texts)]
    report = explain(*paths)
    assert report["diagnosis"]["rank"] == (25 if stamped else 17)
    assert explain(*paths[::-1]) == explain(paths[0].parent) == report


def test_a_torchrun_folder_gives_the_ranks_and_their_times(write, tmp_path):
    for rank, (error, time) in enumerate([(logs.OOM, 1933000009), (SHAPES, 1933000001)]):
        details = {"py_callstack": raised(error), "timestamp": str(time)}
        write(
            f"none_x/attempt_0/{rank}/error.json", json.dumps({"message": {"extraInfo": details}})
        )
        write(f"none_x/attempt_0/{rank}/stderr.log", raised(error))
        write(f"none_x/attempt_0/{rank}/stdout.log", steps())
    write("none_x/weights.pt", raised("KeyError: 3"))
    found = explain(tmp_path)["diagnosis"]
    assert (found["text"], found["rank"], found["where"]) == (SHAPES, 1, "/job/train.py:7")


def node_report(found, failed_at, follow_on=False):
    values = {"failed_at": failed_at, "host": "a", "follow_on": follow_on}
    return json.dumps({"format": 1, "diagnosis": found and found.to_json(), **values})


def test_of_several_nodes_reports_the_earliest_own_failure_wins(write, tmp_path):
    killed = facts.of_signal(9, oom_killed=True, rank=9)
    paths = [
        write("0/report.json", node_report(facts.of_family("network", "gone"), 1.0, True)),
        write("1/report.json", node_report(facts.of_signal(15), 3.0)).parent,
        write("2/report.json", node_report(None, None)),
        write("3/report.json", node_report(killed, 2.0)).parent,
    ]
    write("3/output.log", raised(SHAPES))
    assert explain(*paths)["diagnosis"] == explain(tmp_path)["diagnosis"] == killed.to_json()
    assert explain(paths[0])["diagnosis"]["family"] == "network"
    assert explain(paths[0], tmp_path / "3/output.log")["diagnosis"]["family"] == "shape-mismatch"
    assert explain(paths[2])["diagnosis"] is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "diag', "is not a report"),
        ('{"format": 2, "diagnosis": null}', "this trainmend reads 1"),
        ('{"format": 1, "diagnosis": {"family": 3}}', "`family` is missing"),
    ],
)
def test_a_faulty_report_is_refused_by_name(write, capsys, text, message):
    assert cli.main(["explain", str(write("report.json", text))]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["a\x1b[2J\x1b]0;b\x07.log", os.fsdecode(b"caf\xe9.log")], ids=ascii
)
def test_a_logs_name_stays_text(write, capsys, name):
    path = write(name, "TokenRangeError: labels[0] is 9\n")
    assert cli.main(["explain", str(path), str(write("b.log", PEER))]) == 0
    assert cli.main(["explain", f"{path}.absent"]) == 2
    assert "".join(capsys.readouterr()).replace("\n", "").isprintable()
    assert explain(path)["matches"][0]["log"] == str(path)


def test_a_step_names_no_file_for_text_that_is_in_none():
    found = diagnosis_of("TokenRangeError: labels[2] is 50, but the table has 50 rows\n")
    assert found.next[0].endswith(" LOG")


STOPPED_LAUNCHER = (
    "W0405 06:07:08.100000 11 api.py:9] Received 15 death signal, shutting down workers\n"
    "Traceback (most recent call last):\n"
    f'  File "{LIBRARY}/torch/distributed/run.py", line 9, in <module>\n    main()\n'
    "torch.distributed.elastic.multiprocessing.api.SignalException: Process 11 got signal: 15\n"
)


def test_a_launcher_stopped_after_a_time_out_is_not_to_blame():
    waited = raised("RuntimeError: DataLoader timed out after 60 seconds")
    assert diagnosis_of(waited + STOPPED_LAUNCHER).family == "hang"


def told_by_run(family, label=""):
    found = facts.of_family(family, "it was seen", rank=5, where="/job/train.py:7")
    heading, *rows = verdict.lines(found)
    return "".join(f"{label}{line}\n" for line in (f"trainmend: {heading}", *rows))


@pytest.mark.parametrize("label", ["", "2: ", "2027-01-02T03:04:05Z "])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("family", ["hang", "native-crash", "host-oom"])
def test_runs_verdict_in_a_log_counts(family, label, newline):
    lost_peer = raised("RuntimeError: Connection closed by peer", line=9)
    log = steps() + lost_peer + told_by_run(family, label) + STOPPED_LAUNCHER
    found = diagnosis_of(log.replace("\n", newline))
    assert (found.family, found.rank, found.where) == (family, 5, "/job/train.py:7")


@pytest.mark.parametrize("later", ["trainmend: the job is making progress again\n", steps()])
def test_a_verdict_that_the_job_outlived_does_not(later):
    assert diagnosis_of(told_by_run("hang") + later) is None
    assert diagnosis_of(told_by_run("hang") + later + raised(SHAPES)).family == "shape-mismatch"
