"""The patched wheels, and trainmend itself, in new environments."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from toy_upstream import commit_all, pin
from trainmend import files
from trainmend.project import Project

pytestmark = pytest.mark.registry

ROOT = Project.find().root


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def new_bin(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv/bin"


@pytest.fixture
def clone(tmp_path):
    """The working tree as it is now, committed."""
    folder = tmp_path / "clone"
    generated = ".*", "__pycache__", "build", "dist", "edit", "upstream", "wheelhouse"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*generated))
    shutil.copy(ROOT / ".gitmodules", folder)
    commit = commit_all(folder)
    for path in re.findall(r"path = (.+)", (folder / ".gitmodules").read_text()):
        pin(folder, path, commit)
    commit_all(folder)
    return folder


def test_wheels_are_reproducible_and_install_over_the_originals(tmp_path, new_bin):
    def build(umask):
        out = tmp_path / f"dist-{umask:o}"
        env = os.environ | {"TRAINMEND_CACHE": str(tmp_path / f"cache-{umask:o}")}
        run(sys.executable, "-m", "trainmend", "wheels", "--out", out, env=env, umask=umask)
        return out, {path.name: files.sha256(path) for path in out.iterdir()}

    (out, hashes), (_, other_hashes) = build(0o022), build(0o077)
    assert hashes == other_hashes
    assert {name.partition("-")[0] for name in hashes} >= {"lampe", "monai", "transformers"}

    pip = [new_bin / "pip", "install", "--no-deps", "--no-compile"]
    run(*pip, "lampe==0.9.0", "transformers==5.17.0")
    run(
        *pip,
        "--no-index",
        "--find-links",
        out,
        "-c",
        out / "constraints.txt",
        "lampe",
        "transformers",
    )
    frozen = run(new_bin / "pip", "freeze").split()
    assert frozen == ["lampe==0.9.0+trainmend.1", "transformers==5.17.0+trainmend.1"]

    site = next(new_bin.parent.glob("lib/*/site-packages"))
    probe = (
        "import lampe.step_guard as a, transformers.token_range as b; print(a.__file__, b.__file__)"
    )
    origins = run(sys.executable, "-c", probe, env=os.environ | {"PYTHONPATH": str(site)})
    assert origins.count(str(site)) == 2
    assert len(list(site.glob("*.dist-info/sboms/trainmend.cdx.json"))) == 2

    run(new_bin / "pip", "uninstall", "--yes", "lampe", "transformers")
    assert not [*site.glob("lampe*/**/*.py"), *site.glob("transformers*/**/*.py")]


@pytest.mark.parametrize("source", ["built package", "git URL"])
def test_the_installed_tool_verifies_away_from_the_checkout(source, clone, new_bin, tmp_path):
    if source == "git URL":
        # Git then fails if it tries to fetch a submodule.
        offline = os.environ | {"GIT_ALLOW_PROTOCOL": "file"}
        run(new_bin / "pip", "install", f"git+{clone.as_uri()}", env=offline)
    else:
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "built", clone)
        run(new_bin / "pip", "install", *(tmp_path / "built").glob("*.whl"))
    shutil.rmtree(clone)

    verify = [new_bin / "trainmend", "verify", "nan-step", "--no-bench", "--json"]
    report = json.loads(run(*verify, "--python", sys.executable, cwd=tmp_path))
    assert [row["verdict"] for row in report["cases"][0]["checks"]].count("pass") >= 4
    listed = json.loads(run(new_bin / "trainmend", "list", "--json", cwd=tmp_path))["cases"]
    assert {case["case"]: case["patches"] for case in listed} == {
        case.name: case.patch_hashes for case in Project.find().cases()
    }
    run(new_bin / "trainmend", "export", "lampe", cwd=tmp_path)
    explained = run(new_bin / "trainmend", "explain", "-", input="No module named 'amp_C'")
    assert explained.startswith("fused-fallback")
