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
ON_CPU = [
    case.name
    for case in Project.find().cases()
    if not case.opt_in and any(check.device != "gpu" for check in case.checks)
]


def trainmend(*args, root=ROOT):
    env = os.environ | {"TRAINMEND_ROOT": str(root)}
    command = [sys.executable, "-m", "trainmend", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def copy_project(folder):
    for name in ("patches", "bench", "fixed_scripts"):
        shutil.copytree(ROOT / name, folder / name)


def run_rows(done):
    assert done.stdout, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    rows = case["checks"] + case["benchmarks"] + case["figures"]
    return [row for row in rows if row["verdict"] != "needs GPU"]


@pytest.mark.parametrize("case", ON_CPU)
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
    copy_project(tmp_path)
    patches = (tmp_path / "patches" / package).glob("*.patch")
    replace_in(next(path for path in patches if f"b/{edited}" in path.read_text()), old, new)

    done = trainmend("verify", case, "--json", "--no-bench", "--device", "cpu", root=tmp_path)
    assert {(row["evidence"], row["verdict"]) for row in run_rows(done)} == {("reproduced", "fail")}
    assert done.returncode == 1


@pytest.mark.parametrize(("neutralised", "other"), [("monai", "torch"), ("torch", "monai")])
def test_each_nvrtc_patch_stands_alone(tmp_path, neutralised, other):
    copy_project(tmp_path)
    patch = next(tmp_path.glob(f"patches/{neutralised}/*.patch"))
    replace_in(patch, "atexit.register(_pin_loaded_nvrtc)", "pass")
    done = trainmend("verify", "nvrtc-exit", "--json", "--no-bench", "--runs", "2", root=tmp_path)
    verdicts = {row["arm"]: row["verdict"] for row in run_rows(done)}
    assert verdicts == {f"patched-{neutralised}": "fail", f"patched-{other}": "pass"}


def test_the_gpu_measurements_of_nvrtc_exit_run_at_toy_size(tmp_path):
    copy_project(tmp_path)
    manifest = tmp_path / "bench/nvrtc-exit/case.toml"
    replace_in(manifest, 'device = "gpu"', 'device = "cpu"')
    # Both benchmarks are one script, and the CPU has no mixed precision to compare.
    text = manifest.read_text()
    manifest.write_text(text[: text.index("[[benchmark]]")] + text[text.rindex("[[benchmark]]") :])
    rows = run_rows(trainmend("bench", "nvrtc-exit", "--json", "--seconds", "1", root=tmp_path))
    assert [row["name"] for row in rows if row["verdict"] != "broken"] == [
        "against-no-amp",
        "checkpointing",
    ]
