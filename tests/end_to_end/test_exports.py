"""The real exports apply to their releases, and their tests tell patched from original."""

import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as xml
from pathlib import Path

import pytest
import torch

from toy_upstream import commit_all
from trainmend import cli, files, trees
from trainmend.exporting import recipe
from trainmend.patching import git
from trainmend.project import Project
from trainmend.registry import Registry

pytestmark = pytest.mark.registry

PACKAGES = {package.name: package for package in Project.find().packages()}


def release_of(package, *, patched):
    if package.installed:
        return trees.mirrored(package, Path(torch.__file__).parents[1], patch=patched)
    wheel = Registry().fetch(package.release)
    return trees.patched(package, wheel) if patched else trees.unpacked(wheel)


@pytest.fixture(params=PACKAGES)
def plan(request, tmp_path):
    assert cli.main(["export", request.param, "--out", str(tmp_path / "export")]) == 0
    return recipe.load(PACKAGES[request.param])


def test_git_am_gives_the_patched_files_at_the_repositorys_paths(plan, tmp_path):
    original, patched = (release_of(plan.package, patched=state) for state in (False, True))
    touched = {name for patch in plan.package.patches for name in patch.touched}
    clone = tmp_path / "clone"
    for name in touched:
        if (original / name).exists():
            files.write_bytes(clone / plan.source_root / name, (original / name).read_bytes())
    if any(step.diffs for step in plan.steps):  # upstream's own tests are in its source release
        download = ["pip", "download", "--no-deps", "--no-binary", plan.package.name]
        command = [sys.executable, "-m", *download, plan.package.release.requirement]
        subprocess.run(command, cwd=tmp_path, check=True)
        shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "source", filter="data")
        shutil.copytree(next(tmp_path.glob("source/*/tests")), clone / "tests")
    commit_all(clone)

    git(clone, "am", *sorted(tmp_path.glob("export/*.patch")))
    for name in touched:
        header = "" if (original / name).exists() else plan.header
        expected = header + (patched / name).read_text()
        assert (clone / plan.source_root / name).read_text() == expected
    assert {name: (clone / name).read_text() for name in plan.tests} == plan.tests


def test_each_regression_test_fails_before_its_patch_and_passes_after(plan, tmp_path):
    if plan.package.name == "nvdiffrast":
        pytest.skip("needs a GPU, and nvdiffrast built from its repository")

    def failed_files(patched):
        report = tmp_path / f"{patched}.xml"
        env = os.environ | {"PYTHONPATH": str(release_of(plan.package, patched=patched))}
        env["TORCHDYNAMO_DISABLE"] = "1"  # compiling takes a minute, and is not what they test
        command = [sys.executable, "-m", "pytest", "-ojunit_family=xunit1", "--junitxml", report]
        subprocess.run([*command, *plan.tests], cwd=tmp_path / "export", env=env, check=False)
        tests = list(xml.parse(report).iter("testcase"))
        assert not {outcome.tag for test in tests for outcome in test} & {"skipped", "error"}
        return {test.get("file") for test in tests if test.find("failure") is not None}

    assert failed_files(patched=True) == set()
    assert failed_files(patched=False) == set(plan.tests)
