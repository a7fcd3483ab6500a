"""The patched wheels, and trainmend itself, in new environments."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from environments import Environment
from toy_upstream import commit_all, pin
from trainmend.base import files
from trainmend.project import Project
from trainmend.proof import recorded

pytestmark = pytest.mark.registry

ROOT = Project.find().root


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def env(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture
def clone(tmp_path):
    """The working tree as it is now, committed."""
    folder = tmp_path / "clone"
    generated = ".*", "__pycache__", "build", "dist", "edit", "upstream", "wheelhouse"
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(*generated))
    shutil.copy(ROOT / ".gitmodules", folder)
    commit = commit_all(folder)
    for path in re.findall(r"path = (.+)", (folder / ".gitmodules").read_text()):
        pin(folder, path, commit)
    commit_all(folder)
    return folder


def test_wheels_are_reproducible_and_install_over_the_originals(tmp_path, env):
    def build(umask):
        out = tmp_path / f"dist-{umask:o}"
        own = os.environ | {"TRAINMEND_CACHE": str(tmp_path / f"cache-{umask:o}")}
        run(sys.executable, "-m", "trainmend", "wheels", "--out", out, env=own, umask=umask)
        return out, {path.name: files.sha256(path) for path in out.iterdir()}

    (out, hashes), (_, other_hashes) = build(0o022), build(0o077)
    assert hashes == other_hashes
    assert {name.partition("-")[0] for name in hashes} >= {"lampe", "monai", "transformers"}

    install = ["install", "--no-deps", "--no-compile"]
    env.pip(*install, "lampe==0.9.0", "transformers==5.17.0")
    ours = ["--no-index", "--find-links", out, "-c", out / "constraints.txt"]
    env.pip(*install, *ours, "lampe", "transformers")
    frozen = env.pip("freeze").split()
    assert frozen == ["lampe==0.9.0+trainmend.3", "transformers==5.17.0+trainmend.2"]

    site = env.site
    probe = (
        "import lampe.step_guard as a, transformers.token_range as b; print(a.__file__, b.__file__)"
    )
    origins = run(sys.executable, "-c", probe, env=os.environ | {"PYTHONPATH": str(site)})
    assert origins.count(str(site)) == 2
    assert len(list(site.glob("*.dist-info/sboms/trainmend.cdx.json"))) == 2

    env.pip("uninstall", "--yes", "lampe", "transformers")
    assert not [*site.glob("lampe*/**/*.py"), *site.glob("transformers*/**/*.py")]


@pytest.mark.xdist_group("verify")
@pytest.mark.parametrize(
    ("source", "name", "checks"), [("built package", "nan-step", 4), ("git URL", "failed-save", 1)]
)
def test_the_installed_tool_verifies_away_from_the_checkout(
    source, name, checks, clone, env, tmp_path, monkeypatch
):
    if source == "git URL":
        # Git then fails if it tries to fetch a submodule.
        monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
        env.pip("install", "--no-compile", f"git+{clone.as_uri()}")
    else:
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "built", clone)
        env.pip("install", "--no-compile", *(tmp_path / "built").glob("*.whl"))
    shutil.rmtree(clone)
    for link in ("common/nvrtc_pin.py", "npe/step_guard.py"):  # as they are in a checkout
        installed, ours = (top / "fixed_scripts" / link for top in (env.site, ROOT))
        assert installed.read_bytes() == ours.read_bytes()

    new_bin = env.python.parent
    verify = [new_bin / "trainmend", "verify", name, "--no-bench", "--json", "--device=cpu"]
    (case,) = json.loads(run(*verify, "--python", sys.executable, cwd=tmp_path))["cases"]
    on_cpu = [(row["verdict"], row["problem"]) for row in case["checks"] if row["device"] == "cpu"]
    assert on_cpu == [("pass", "")] * checks
    parity = [row for row in case["parity"] if row["device"] == "cpu"]
    assert {(row["verdict"], row["problem"]) for row in parity} == {("pass", "")}
    listed = json.loads(run(new_bin / "trainmend", "list", "--json", cwd=tmp_path))["cases"]
    assert {case["case"]: case["patches"] for case in listed} == {
        case.name: case.patch_hashes for case in Project.find().cases()
    }
    kept = [recorded.best(case, ROOT / "bench/results") for case in Project.find().cases()]
    assert [case["recorded"] for case in listed] == [each and each.to_json() for each in kept]
    run(new_bin / "trainmend", "export", "lampe", cwd=tmp_path)
    explained = run(new_bin / "trainmend", "explain", "-", input="No module named 'amp_C'")
    assert explained.startswith("fused-fallback")
