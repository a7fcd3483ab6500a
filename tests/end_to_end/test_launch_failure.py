"""The launch-failure case can fail, and its GPU measurements run at toy size."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from toy import replace_in
from trainmend.project import Project

pytestmark = pytest.mark.registry


@pytest.fixture
def root(tmp_path):
    for name in ("patches", "bench", "fixed_scripts"):
        shutil.copytree(Project.find().root / name, tmp_path / name)
    return tmp_path


def result_of(root, command, *flags):
    arguments = [sys.executable, "-m", "trainmend", command, "launch-failure", *flags]
    env = os.environ | {"TRAINMEND_ROOT": str(root)}
    done = subprocess.run(
        [*arguments, "--json", "--device", "cpu"], env=env, capture_output=True, check=False
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["cases"][0]


def test_a_resume_that_forgets_the_optimizer_fails(root):
    forgotten = 'self.optimizer.load_state_dict(state["optimizer"])'
    replace_in(root / "fixed_scripts/npe/training.py", forgotten, "pass")
    _, kill = result_of(root, "verify", "--no-bench")["checks"]
    assert (kill["evidence"], kill["verdict"]) == ("fault-injected", "fail")
    assert "The failure occurred for item" in kill["problem"]  # the weights differ


def test_the_measurements_do_their_work(root):
    """Speed is not tested: any verdict but `broken` will do."""
    replace_in(root / "bench/launch-failure/case.toml", 'device = "gpu"', 'device = "cpu"')
    result = result_of(root, "bench", "--pairs=3")
    assert len(result["benchmarks"][0]["throughput"]["patched"]) == 3
    assert [row["verdict"] in ("pass", "fail") for row in result["figures"]] == [True, True]
