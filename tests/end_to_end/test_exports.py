"""The real exports apply to their releases, and their tests tell patched from original."""

import functools
import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as xml
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from environments import Environment
from libraries import REGISTRY
from toy_upstream import commit_all
from trainmend import cli
from trainmend.base import files, interpreters
from trainmend.inplace import installs
from trainmend.maintain.export import commits, recipe
from trainmend.overlay import trees
from trainmend.patchset import patching, selection
from trainmend.patchset.patching import git
from trainmend.project import Project

pytestmark = pytest.mark.registry

PACKAGES = {package.name: package for package in Project.find().packages()}
STEPS = [(name, patch) for name, package in PACKAGES.items() for patch in package.patches]
# Each costs two cold imports, so CI runs those of the first patches, and `nox -s matrix` all.
REPRODUCED = [
    pytest.param(name, patch, marks=[pytest.mark.gpu] * (name == "nvdiffrast"))
    for name, patch in STEPS
    if patch.number == "0001" or os.environ.get("TRAINMEND_TEST_MATRIX")
]
RUN_SCRIPT = "runpy.run_path(sys.argv[1])"


def named(value):
    return getattr(value, "number", value)


def needed_by(package, patch):
    return [each for each in package.patches if each.number in patch.depends_on]


@functools.cache
def site_of(name):
    return installs.site_for(PACKAGES[name], interpreters.inspect(sys.executable))


def release_of(package, *, patched):
    if package.installed:
        site = site_of(package.name) or pytest.skip(f"needs {package.name}")
        return trees.mirrored(package, site, patch=patched)
    wheel = REGISTRY.fetch(package.release)
    return trees.patched(package, wheel) if patched else trees.unpacked(wheel)


@pytest.fixture(params=PACKAGES)
def plan(request, tmp_path):
    """The whole series, as `upstream` applies it."""
    whole = recipe.load(PACKAGES[request.param])
    for patch in commits.for_upstream(whole):
        files.write_bytes(tmp_path / "export" / patch.path.name, patch.data)
    for name, text in whole.tests.items():
        files.write_bytes(tmp_path / "export" / name, text.encode())
    return whole


@pytest.mark.parametrize(("name", "patch"), STEPS, ids=named)
def test_a_patch_exports_alone_and_needs_only_what_it_names(name, patch, tmp_path):
    package = PACKAGES[name]
    assert cli.main(["export", name, "--patch", patch.number, "--out", str(tmp_path)]) == 0
    assert [path.name for path in tmp_path.glob("*.patch")] == [patch.path.name]
    reproducer = (tmp_path / f"{patch.number}-reproduce.py").read_text()
    assert len([line for line in reproducer.splitlines() if line]) <= 30
    assert not any(ours in reproducer for ours in ("trainmend", "harness", "fixed_scripts"))

    needed = needed_by(package, patch)
    assert [each.number for each in needed if each.number < patch.number] == [*patch.depends_on]
    assert all(each.is_for_upstream for each in needed) or not patch.is_for_upstream
    originals = selection.read_touched(package, release_of(package, patched=False))
    assert patching.applied([*needed, patch], originals, name).keys() >= set(patch.touched)


@pytest.mark.parametrize(("name", "patch"), REPRODUCED, ids=named)
def test_a_patch_alone_cures_its_reproducer(name, patch, tmp_path):
    package = PACKAGES[name]
    python = Environment(tmp_path / "env").lend_all_but("transformers").python
    site = (
        Path(torch.__file__).parents[1] if name == "torch" else release_of(package, patched=False)
    )

    def run(patches):
        only = replace(package, patches=tuple(patches), variants=())
        tree = trees.mirrored(only, site, patch=True) if patches else site
        script = package.folder / f"export/{patch.number}-reproduce.py"
        env, start = os.environ | {"PYTHONPATH": str(tree)}, []
        if name == "nvdiffrast":  # the repack cannot find the extension that it has built
            env["PYTHONPATH"] += f"{os.pathsep}{Project.find().harness}"
            start = ["-c", "import rendering as r, runpy, sys; r.load_extension(); " + RUN_SCRIPT]
        return subprocess.run(
            [python, *start, script],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )

    needed = needed_by(package, patch)
    after = run([*needed, patch])
    assert after.returncode == 0, after.stdout + after.stderr
    assert run(needed).returncode != 0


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

    # The package under test comes first on the path, transformers too.
    python = Environment(tmp_path / "env").lend_all_but("transformers").python

    def failed_files(patched):
        report = tmp_path / f"{patched}.xml"
        env = os.environ | {"PYTHONPATH": str(release_of(plan.package, patched=patched))}
        env["TORCHDYNAMO_DISABLE"] = "1"  # compiling takes a minute, and is not what they test
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [python, "-m", "pytest", "-ojunit_family=xunit1", "--junitxml", report]
        subprocess.run([*command, *plan.tests], cwd=tmp_path / "export", env=env, check=False)
        tests = list(xml.parse(report).iter("testcase"))
        assert not {outcome.tag for test in tests for outcome in test} & {"skipped", "error"}
        return {test.get("file") for test in tests if test.find("failure") is not None}

    assert failed_files(patched=True) == set()
    assert failed_files(patched=False) == set(plan.tests)
