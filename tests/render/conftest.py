"""Puts the patched nvdiffrast first on the path, before any test here imports it."""

import os
import sys
from pathlib import Path

import pytest

from trainmend import trees
from trainmend.project import Project
from trainmend.registry import Registry

_PROJECT = Project.find()


def _patched_tree():
    if own_build := os.environ.get("TRAINMEND_TEST_NVDIFFRAST"):
        return Path(own_build).resolve()
    wheelhouse = os.environ.get("TRAINMEND_TEST_WHEELHOUSE")
    package = _PROJECT.package("nvdiffrast")
    registry = Registry(Path(wheelhouse).resolve() if wheelhouse else None)
    return trees.patched(package, registry.fetch(package.release))


sys.path[:0] = map(str, [_patched_tree(), _PROJECT.root / "bench"])


@pytest.fixture
def rasterizer(monkeypatch):
    """Runs the patched Python layer on the CPU, over a brute-force rasterizer."""
    import brute_force

    return brute_force.install(monkeypatch)


@pytest.fixture
def cuda():
    import torch

    import rendering

    rendering.load_extension()
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def split_into(monkeypatch):
    """From the call on, new contexts split every mesh into pieces of so many triangles."""
    from nvdiffrast.torch import large_meshes, mesh_pieces

    def force(triangles):
        monkeypatch.setattr(large_meshes, "WHOLE_TRIANGLES", 0)
        monkeypatch.setattr(mesh_pieces, "PIECE_TRIANGLES", triangles)

    return force
