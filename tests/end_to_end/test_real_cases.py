"""`verify` on the real releases."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from toy import replace_in
from trainmend.project import Project

pytestmark = pytest.mark.registry

ROOT = Project.find().root


def trainmend(*args, root=ROOT):
    env = os.environ | {"TRAINMEND_ROOT": str(root)}
    command = [sys.executable, "-m", "trainmend", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def run_rows(done):
    assert done.stdout, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    return [row for row in case["checks"] + case["benchmarks"] if row["verdict"] != "needs GPU"]


@pytest.mark.parametrize("case", [case.name for case in Project.find().cases() if not case.opt_in])
def test_the_original_fails_and_the_patched_one_does_not(case):
    done = trainmend("verify", case, "--json", "--no-bench", "--device", "cpu")
    rows = run_rows(done)
    assert {(row["verdict"], row["problem"]) for row in rows} == {("pass", "")}
    assert done.returncode == 0


@pytest.mark.parametrize("case", ["nan-step", "token-range"])
def test_a_benchmark_does_its_work(case):
    """Speed is not tested: any verdict but `broken` will do."""
    rows = run_rows(
        trainmend("bench", case, "--json", "--pairs", "3", "--seconds", "1", "--device", "cpu")
    )
    assert [len(row["throughput"].get("patched", ())) for row in rows] == [3], rows


@pytest.mark.parametrize(
    ("package", "case", "edited", "old", "new"),
    [
        (
            "lampe",
            "nan-step",
            "lampe/utils.py",
            "self.guard.step(loss, self.optimizer, self.parameters, self.clip)",
            "loss.isfinite() and (loss.backward(), self.optimizer.step())",
        ),
        (
            "transformers",
            "token-range",
            "transformers/trainer.py",
            "screen_token_range(self, train_dataloader)",
            "pass",
        ),
        (
            "transformers",
            "token-range",
            "transformers/models/esm/modeling_esm.py",
            "resize_head_bias(self.lm_head.bias, new_embeddings)",
            "self.lm_head.bias",
        ),
    ],
    ids=["gdstep", "trainer", "esm-head"],
)
def test_a_neutralised_patch_fails(tmp_path, package, case, edited, old, new):
    for folder in ("patches", "bench"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    patches = (tmp_path / "patches" / package).glob("*.patch")
    replace_in(next(path for path in patches if f"b/{edited}" in path.read_text()), old, new)

    done = trainmend("verify", case, "--json", "--no-bench", "--device", "cpu", root=tmp_path)
    assert {(row["evidence"], row["verdict"]) for row in run_rows(done)} == {("reproduced", "fail")}
    assert done.returncode == 1
