"""Lays the patched releases over the installed ones, before any test here imports them."""

import logging
import os
import sys
from pathlib import Path

import pytest

from trainmend import trees
from trainmend.project import Project
from trainmend.registry import Registry

_WHEELHOUSE = os.environ.get("TRAINMEND_TEST_WHEELHOUSE")
REGISTRY = Registry(Path(_WHEELHOUSE).resolve() if _WHEELHOUSE else None)
PATCHED = {
    package.module: trees.patched(package, REGISTRY.fetch(package.release))
    for package in Project.find().packages(["lampe", "megatron-core", "transformers"])
}
sys.path[:0] = map(str, PATCHED.values())


@pytest.fixture(scope="session")
def original_tree():
    def find(name):
        return trees.unpacked(REGISTRY.fetch(Project.find().package(name).release))

    return find


@pytest.fixture(scope="session")
def patched_env():
    """For a process that a test starts."""
    paths = [*map(str, PATCHED.values()), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def guard_log():
    """The messages that the token-range check logs."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("transformers.token_range")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
