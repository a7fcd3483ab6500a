"""What `verify` concludes from each way in which the arms can behave."""

import json
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from toy import PRELUDE, make_wheel, replace_in
from trainmend import cli
from trainmend.base import files
from trainmend.project import Project, fingerprint
from trainmend.proof import throughput, verification
from trainmend.proof.arms import Arm
from trainmend.proof.runner import Runner
from trainmend.proof.verification import Proof


def test_a_real_fix_passes_and_keeps_each_log(toy):
    result = toy.result()
    (row,) = result["checks"]
    assert (row["verdict"], row["evidence"], row["outcome"]) == ("pass", "reproduced", "fixed")
    assert row["original_line"] == "ZeroDivisionError: division by zero"
    original, patched = ((result["log_folder"] / name).read_text() for name in row["logs"])
    assert "ZeroDivisionError" in original
    assert "mean is 0.0" in patched
    assert result["patches"] == {"toy/0001-empty.patch": files.sha256(toy.patch)}
    assert result["versions"] == {"toy": "1.0"}


def test_the_table_has_a_row_for_each_job_even_in_an_ascii_locale(toy):
    toy.benchmark()
    table = toy.verify(env={"PYTHONIOENCODING": "ascii"}).replace("|", " ")
    assert re.search(
        r"empty-mean +empty +CPU +fault in 1 of 1 run +no fault in 1 run +reproduced +fixed +pass",
        table,
    )
    assert re.search(r"speed +CPU +100 items/s +1\.000.* pass", table)
    assert "  reproduced: the real library failed by itself\n" in table
    assert "fault-injected" not in table
    assert table.endswith("OK: 2 pass\n")


@pytest.mark.parametrize(
    ("body", "verdict", "evidence", "problem"),
    [
        ("print('mean is 0')", "fail", "not reproduced", "the original failed in 0 of 1 runs"),
        ("print('ZeroDivisionError')", "fail", "not reproduced", "the original failed in 0 of 1"),
        ("import absent", "broken", "not reproduced", "No module named 'absent'"),
        ("1 / 0", "fail", "reproduced", "the patched arm shows the fault too"),
        ("toy.mean([]); sys.exit(3)", "fail", "reproduced", "ended with exit status 3"),
        ("toy.mean([]); os.abort()", "fail", "reproduced", "ended with SIGABRT"),
        ("toy.mean([])", "fail", "reproduced", "did not print: mean is 0"),
    ],
)
def test_anything_else_fails(toy, body, verdict, evidence, problem):
    toy.reproduce(body)
    (row,) = toy.result(status=1)["checks"]
    assert (row["verdict"], row["evidence"]) == (verdict, evidence)
    assert problem in row["problem"]


def test_a_run_that_does_not_show_which_copy_it_imported_proves_nothing(toy):
    (toy.case / "reproduce.py").write_text("import toy\nprint('mean is', toy.mean([]))")
    (row,) = toy.result(status=1)["checks"]
    assert row["problem"] == "the reproducer did not confirm that it imported the original toy"


def test_the_users_pythonpath_cannot_shadow_an_arm(toy, tmp_path):
    (tmp_path / "toy.py").write_text("raise SystemExit('the wrong toy')")
    assert "OK: 1 pass" in toy.verify(env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize(("expected", "status"), [("SIGSEGV", 0), ("SIGABRT", 1)])
def test_a_crash_must_come_by_the_named_signal(toy, expected, status):
    body = "print('mean is 0' if PATCHED else 'ZeroDivisionError')\n"
    toy.reproduce(body + "PATCHED or os.kill(os.getpid(), signal.SIGSEGV)", signal=expected)
    assert toy.result(status=status)["checks"][0]["verdict"] == ["pass", "broken"][status]


def test_a_race_needs_five_crashes_and_gets_its_bound(toy):
    counter = toy.root / "counter"
    counter.write_text("")
    every_other = f"f = open({str(counter)!r}, 'a'); f.write('.'); f.flush()\n"
    toy.reproduce(
        every_other + "print('mean is', toy.mean([] if f.tell() % 2 else [0]))", race=True
    )
    (row,) = toy.result("--jobs", "1")["checks"]
    assert (row["original_failures"], row["original_runs"], row["patched_runs"]) == (5, 9, 29)
    assert "no fault in 3 runs (rate under 63.2%)" in toy.verify("--runs", "3")


def test_an_exclusive_check_runs_alone(toy):
    busy = str(toy.root / "busy")
    alone = f"os.mkdir({busy!r}); time.sleep(0.2); os.rmdir({busy!r})\n"
    toy.reproduce(alone + "print('mean is', toy.mean([]))", exclusive=True)
    assert "no fault in 4 runs" in toy.verify("--runs", "4", "--jobs", "4")


def test_a_slow_run_does_not_hold_back_the_next(toy):
    last = str(toy.root / "last")
    toy.reproduce(
        "log = os.readlink('/proc/self/fd/1')\n"
        f"log.endswith('patched.4.log') and os.mkdir({last!r})\n"
        f"while log.endswith('patched.1.log') and not os.path.exists({last!r}): time.sleep(0.01)\n"
        "print('mean is', toy.mean([]))",
        timeout=60,
    )
    assert "no fault in 4 runs" in toy.verify("--runs", "4", "--jobs", "2")


def test_each_patch_can_be_proved_alone_and_an_installed_package_is_left_as_it_is(toy, tmp_path):
    site = tmp_path / "site"
    (site / "big/deep").mkdir(parents=True)
    (site / "big/__init__.py").write_text(source := "from .deep import x\nFIXED = False\n")
    (site / "big/deep/__init__.py").write_text("x = 1\n")
    (big := toy.root / "patches/big").mkdir()
    settings = (toy.package / "package.toml").read_text()
    (big / "package.toml").write_text(settings + 'installed = true\nno_wheel = "it is big"\n')
    message = toy.patch.read_text().partition("diff --git")[0]
    (big / "0001-fix.patch").write_text(
        f"{message}diff --git a/big/__init__.py b/big/__init__.py\n--- a/big/__init__.py\n"
        "+++ b/big/__init__.py\n@@ -1,2 +1,2 @@\n from .deep import x\n"
        "-FIXED = False\n+FIXED = True\n"
    )
    replace_in(toy.manifest, 'patch"]', 'patch", "big/0001-fix.patch"]\neach_alone = true')
    toy.reproduce(
        "import big; print('imported big from', big.__file__)\n"
        "print('mean is', 0 if big.FIXED else toy.mean([]), ARM['arm'])"
    )
    report = json.loads(toy.verify("--json", env={"PYTHONPATH": str(site)}))
    lines = [row["patched_line"] for row in report["cases"][0]["checks"]]
    assert lines == ["mean is 0.0 patched-toy", "mean is 0 patched-big"]
    assert (site / "big/__init__.py").read_text() == source
    assert "never built as a wheel: it is big" in toy.run("wheels", "big", status=2)


def test_an_asset_is_unpacked_but_kept_off_the_path(toy):
    digest = files.sha256(make_wheel(toy.wheel.parent, "extra"))
    toy.extend(
        f'[[asset]]\nname = "lib"\ndistribution = "extra"\nrelease = "1.0"\nsha256 = ["{digest}"]\n'
    )
    toy.reproduce(
        "import importlib.util; assert not importlib.util.find_spec('extra')\n"
        "assert os.access(ARM['assets']['lib'] + '/extra/run.sh', os.X_OK)\n"
        "print('mean is', toy.mean([]))"
    )
    assert "OK: 1 pass" in toy.verify()


def test_a_gpu_claim_is_not_a_pass_and_shows_its_recorded_result_until_that_is_stale(toy):
    result = toy.result()
    toy.extend('device = "gpu"\n')
    result["code"] = fingerprint.of_case(Project(toy.root).cases()[0])
    assert toy.verify().endswith("Nothing was run: 1 needs GPU\n")

    del result["log_folder"], result["recorded"]
    result["machine"] |= {"gpu": "Some GPU", "driver": "1.2"}
    result["checks"][0]["device"] = "cuda"
    files.write_bytes(toy.root / "bench/results/empty-mean.json", json.dumps(result).encode())
    table = toy.verify()
    assert "needs GPU; recorded: pass" in table
    assert "Some GPU, driver 1.2" in table

    replace_in(toy.patch, "max(1, len(values))", "(len(values) or 1)")
    assert "needs GPU; recorded: stale" in toy.verify()
    assert "stale (Some GPU" in toy.run("list")


def test_an_arm_ten_per_cent_slower_fails_the_run(toy):
    toy.benchmark("block['seconds'] /= 0.9")
    (row,) = toy.result(status=1)["benchmarks"]
    assert row["verdict"] == "fail"
    assert (row["ratio"]["mean"], row["control"]["mean"]) == pytest.approx((0.9, 1.0))
    assert len(row["logs"]) == 9


@pytest.fixture
def bench_on_nine_cores(toy, monkeypatch, capsys):
    def bench(*flags):
        monkeypatch.setenv("TRAINMEND_ROOT", str(toy.root))
        monkeypatch.setenv("TRAINMEND_CACHE", str(toy.cache))
        monkeypatch.chdir(toy.root)
        monkeypatch.setattr(verification, "most_processes", lambda: 9)
        flags = [*flags, "--json", "--offline", "--device", "cpu", "--python", sys.executable]
        args = cli.build_parser().parse_args(["bench", *flags])
        args.run(args)
        return json.loads(capsys.readouterr().out)["cases"][0]["benchmarks"]

    return bench


@pytest.mark.parametrize(
    ("copies", "groups"), [(2, [1] * 5), (3, [2, 2, 1]), (99, [3, 2])], ids=["none", "some", "all"]
)
def test_pairs_warm_up_as_far_as_there_is_room_and_none_imports_while_one_is_timed(
    toy, tmp_path, bench_on_nine_cores, copies, groups
):
    toy.benchmark("note('t')")
    script, file = toy.case / "throughput.py", tmp_path / "events"
    note = f"def note(event): open({str(file)!r}, 'a').write(event)\n"
    replace_in(script, "channel = socket", f"{note}time.sleep(0.3); note('i')\nchannel = socket")
    replace_in(script, "\nchannel.readline()\n", "\nchannel.readline()\nnote('w')\n")
    replace_in(script, '"unit"', f'"copies": {copies}, "unit"')
    script.write_text(f"{script.read_text()}note('x')\n")
    assert bench_on_nine_cores("--pairs=5")[0]["verdict"] == "pass"

    events = re.sub("t+", "t", file.read_text())
    assert events.replace("i", "") == "".join(f"{'www' * n}t{'xxx' * n}" for n in groups)
    assert events.partition("t")[0].count("i") == 12


def test_a_pair_that_breaks_ahead_of_its_turn_spoils_only_its_own_benchmark(
    toy, bench_on_nine_cores
):
    toy.benchmark()
    fault = "assert 'bad' not in sys.argv, 'no import'\n"
    replace_in(toy.case / "throughput.py", "channel = socket", f"{fault}channel = socket")
    for name in ("bad", "later"):
        toy.extend(f'[[benchmark]]\nname = "{name}"\nargs = ["{name}"]\npairs = 3\nseconds = 1\n')
    rows = bench_on_nine_cores()
    assert [row["verdict"] for row in rows] == ["pass", "broken", "pass"]
    assert rows[1]["problem"].endswith("ended early: AssertionError: no import")


@pytest.mark.parametrize(
    ("gpu", "flags", "size"),
    [("", (None, None), (3, 1)), ("a GPU", (None, None), (7, 9)), ("a GPU", (4, 2), (4, 2))],
)
def test_a_benchmark_has_its_own_size_on_a_gpu(toy, tmp_path, monkeypatch, gpu, flags, size):
    toy.benchmark()
    toy.extend("pairs_on_gpu = 7\nseconds_on_gpu = 9\n")
    monkeypatch.setenv("TRAINMEND_ROOT", str(toy.root))
    sizes = []
    monkeypatch.setattr(
        throughput.Measurement,
        "fill",
        lambda self, *_: sizes.append((self.benchmark.pairs, self.benchmark.seconds)),
    )
    [case] = Project.find().cases()
    arm = Arm("patched", SimpleNamespace(distributions={}), {}, {}, tmp_path)
    proof = Proof(SimpleNamespace(gpu=gpu), Runner(tmp_path, 1), run_checks=False)
    replace(proof, pairs=flags[0], seconds=flags[1]).prove(case, arm, [arm])
    assert sizes == [size]


@pytest.mark.parametrize(
    ("ratio", "verdict", "goal", "status", "when_strict"),
    [(2.1, "pass", "met", 0, 0), (1.966, "pass", "missed", 0, 1), (0.9, "fail", "missed", 1, 1)],
)
def test_a_speed_up_is_a_goal_and_only_a_loss_fails(toy, ratio, verdict, goal, status, when_strict):
    toy.benchmark(f"block['seconds'] /= {ratio}")
    toy.extend("target = 2.0\n")
    result = toy.result(status=status)
    assert [(row["verdict"], row["goal"]) for row in result["benchmarks"]] == [(verdict, goal)]
    shown = goal if verdict == "pass" else verdict
    assert f"| {shown} |" in toy.run("report", result["log_folder"])
    assert toy.verify("--strict", status=when_strict).endswith(f"1 pass, 1 {shown}\n")


@pytest.mark.parametrize(("ratio", "shown", "status"), [(0.9, "missed", 0), (0.7, "fail", 1)])
def test_a_known_cost_reads_missed_down_to_its_floor(toy, ratio, shown, status):
    toy.benchmark(f"block['seconds'] /= {ratio}")
    toy.extend("floor = 0.8\n")
    table = toy.verify(status=status)
    assert "The goal is 0.98×, but the cure has a known cost, so 0.8× passes" in table
    assert table.endswith(f"1 pass, 1 {shown}\n")


def test_inconclusive_fails_only_when_strict(toy):
    by_pair = "os.readlink('/proc/self/fd/1').endswith('1.log')"
    toy.benchmark(f"block['seconds'] = 1.3 if {by_pair} else 0.9")
    assert toy.result()["benchmarks"][0]["verdict"] == "inconclusive"
    assert "FAILED" in toy.verify("--strict", status=1)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("block['steps'] = 0", "the patched arm took 0 of 2 steps"),
        ("block['loss'] = float('nan')", "the patched arm's loss is nan"),
        ("sys.exit('gone')", "the patched arm ended early: gone"),
    ],
)
def test_a_benchmark_that_does_no_work_is_broken(toy, change, problem):
    toy.benchmark(change)
    report = toy.run("bench", "--offline", "--json", status=1)
    (case,) = json.loads(report)["cases"]
    assert case["checks"] == []
    assert (case["benchmarks"][0]["verdict"], case["benchmarks"][0]["problem"]) == (
        "broken",
        problem,
    )


def test_a_benchmark_that_hangs_is_stopped(toy):
    toy.benchmark("time.sleep(600)", timeout=3)
    for seconds in (3, 30):  # on a busy machine, a sound arm can take longer than the first
        replace_in(toy.manifest, "timeout = 3", f"timeout = {seconds}")
        (row,) = toy.result(status=1)["benchmarks"]
        if "patched" in row["problem"]:
            break
    assert row["verdict"] == "broken"
    assert row["problem"] == f"the patched arm hung, and was stopped after {seconds} s"


def test_a_reproducer_gets_no_more_threads_than_the_user_allows(toy):
    toy.reproduce("print('mean is', toy.mean([]), 'on', os.environ['OMP_NUM_THREADS'])")
    (case,) = json.loads(toy.verify("--json", env={"OMP_NUM_THREADS": "1"}))["cases"]
    assert case["checks"][0]["patched_line"] == "mean is 0.0 on 1"


def test_an_opt_in_case_runs_only_when_named(toy):
    replace_in(toy.manifest, "format = 1", "format = 1\nopt_in = true")
    assert "nothing to run" in toy.verify(status=2)
    assert "OK: 1 pass" in toy.verify("Empty_Mean")


def test_a_case_that_needs_a_newer_torch_is_named_and_the_others_run(toy):
    shutil.copytree(toy.case, newer := toy.case.with_name("newer"))
    replace_in(newer / "case.toml", "format = 1", 'format = 1\noldest_torch = "99.1"')
    table = toy.verify()
    assert "Not run: newer needs torch 99.1 or later" in table
    assert table.endswith("OK: 1 pass\n")
    assert "needs torch 99.1" in toy.verify("newer", "empty-mean", status=2)


@pytest.mark.parametrize(
    ("before", "after", "verdict", "failures"),
    [
        ("", "", "pass", 0),
        ("", "assert not os.readlink('/proc/self/fd/1').endswith('patched.3.log')", "fail", 1),
        ("PATCHED and sys.exit(0)", "", "fail", 4),
    ],
    ids=["clean", "one run fails", "the parent never forks"],
)
def test_forked_runs_are_judged_one_by_one(toy, before, after, verdict, failures):
    toy.python = sys.executable  # the harness imports torch
    shutil.copy(Project.find().root / "bench/harness.py", toy.case.parent)
    body = f"import harness; arm = harness.start()\n{before}\nharness.fork_runs(arm)\n{after}\n"
    toy.reproduce(body + "print('mean is', toy.mean([]))", forks=True, race=True)
    (row,) = toy.result("--runs", "4", status=int(verdict != "pass"))["checks"]
    assert (row["original_failures"], row["patched_runs"]) == (5, 4)
    assert (row["verdict"], row["patched_failures"]) == (verdict, failures)


def test_on_many_cores_forked_runs_are_shared_out_and_none_is_lost(toy):
    toy.python = sys.executable
    shutil.copy(Project.find().root / "bench/harness.py", toy.case.parent)
    body = "import harness; harness.fork_runs(harness.start())\nprint('mean is', toy.mean([]))"
    toy.reproduce(body, forks=True, race=True)
    result = toy.result("--runs", "11", "--jobs", "8")
    assert [(row["verdict"], row["patched_runs"]) for row in result["checks"]] == [("pass", 11)]
    assert len([*result["log_folder"].glob("*/*.patched.*.parent.log")]) == 2


@pytest.mark.parametrize(
    ("value", "verdict"), [("0.5", "pass"), ("1.5", "fail"), ("NaN", "broken")]
)
def test_a_figure_is_held_to_its_limit(toy, value, verdict):
    report = f'figure {{"value": {value}, "detail": "of a toy"}}'
    (toy.case / "figure.py").write_text(f"{PRELUDE}print({report!r})")
    toy.extend('[[figure]]\nname = "cost"\nunit = "%"\nat_most = 1\n')
    assert re.search(rf"cost +CPU .* {verdict}", toy.verify(status=int(verdict != "pass")))


def test_a_changed_script_changes_what_a_result_was_made_from(toy):
    files.write_bytes(script := toy.root / "fixed_scripts/part/step.py", b"ONE = 1\n")
    files.write_bytes(toy.root / "fixed_scripts/__init__.py", b"")
    replace_in(toy.manifest, "format = 1", 'format = 1\nscripts = ["part"]')
    toy.reproduce(
        "import fixed_scripts.part.step\n"
        "print('imported fixed_scripts from', fixed_scripts.__file__)\n"
        "print('mean is', toy.mean([]), fixed_scripts.part.step.ONE)"
    )
    before = toy.result()
    script.write_text("ONE = 2\n")
    after = toy.result()
    assert after["checks"][0]["patched_line"] == "mean is 0.0 2"
    assert after["patches"]["fixed_scripts/part"] != before["patches"]["fixed_scripts/part"]


def test_list_prints_a_claim_as_text(toy):
    assert "the mean of nothing is [bold]zero" in toy.run("list")
    assert json.loads(toy.run("list", "--json"))["cases"][0]["packages"] == {"toy": "1.0"}
