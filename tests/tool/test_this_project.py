"""The real patches, cases and results agree with each other."""

import json
import re

import pytest

from trainmend import results, throughput
from trainmend.project import Project
from trainmend.reporting import docs, sources

PROJECT = Project.find()
CASES = {case.name: case for case in PROJECT.cases()}
PATCHES = {patch.name: patch for package in PROJECT.packages() for patch in package.patches}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_explains_itself_and_is_proved_by_its_case(name):
    patch = PATCHES[name]
    headings = re.findall(rb"^(Symptom|Cause|Fix|Cost):", patch.data, re.MULTILINE)
    assert headings == [b"Symptom", b"Cause", b"Fix", b"Cost"]
    assert name in CASES[patch.case].patch_hashes


@pytest.mark.parametrize("path", sorted(PROJECT.results.glob("*.json")), ids=lambda path: path.stem)
def test_a_recorded_result_opens_whole_and_follows_from_its_figures(path):
    result = results.load(path)
    assert result.to_json() == {"figures": []} | json.loads(path.read_text())
    assert result.machine.gpu
    for row in result.benchmarks:
        verdict, mean = row.verdict, row.ratio.mean
        throughput.judge(row)
        assert (row.verdict, row.ratio.mean) == (verdict, pytest.approx(mean))


def test_no_recorded_result_is_stale():
    found = sources.load(PROJECT, PROJECT.results)
    assert not [each.result.case for each in found if each.stale], "record these again on a GPU"


def test_the_figures_in_the_docs_are_those_of_the_results():
    outdated = docs.outdated(PROJECT.root, sources.load(PROJECT, PROJECT.results))
    assert not [*outdated], "run `trainmend report --docs`"
