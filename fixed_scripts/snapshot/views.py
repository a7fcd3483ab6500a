"""Renders a mesh from cameras on a ring around it."""

import math
from typing import Any

import torch

from fixed_scripts.snapshot.meshes import Mesh

# The mesh fills the unit sphere, and the sphere nearly fills the picture.
_DISTANCE = 3.0
_FOCAL_LENGTH = 2.7
_NEAR, _FAR = 1.5, 4.5
_ELEVATION = math.radians(20)


def camera_axes(azimuth: float, up: str) -> torch.Tensor:
    """Right, up and towards the camera, as rows. At azimuth 0, x points to the right."""
    sin, cos = math.sin(azimuth), math.cos(azimuth)
    rise, run = math.sin(_ELEVATION), math.cos(_ELEVATION)
    axes = [(cos, 0, -sin), (-rise * sin, run, -rise * cos), (run * sin, rise, run * cos)]
    return torch.tensor([(x, -z, y) if up == "z" else (x, y, z) for x, y, z in axes])


def render(dr: Any, mesh: Mesh, axes: torch.Tensor, size: int) -> torch.Tensor:
    """Mask, depth and normals, one above the other, as [3 * size, size, 3] bytes."""
    # No matrix product: a training job's autocast or TF32 would round the positions.
    points = torch.stack([(mesh.vertices * axis).sum(1) for axis in axes.to(mesh.vertices)], 1)
    points[:, 2] -= _DISTANCE
    x, y, z = points.unbind(1)
    depth_code = (-z * (_FAR + _NEAR) - 2 * _FAR * _NEAR) / (_FAR - _NEAR)
    pos = torch.stack([_FOCAL_LENGTH * x, _FOCAL_LENGTH * y, depth_code, -z], 1)
    rast = dr.rasterize(dr.device_context(pos), pos[None], mesh.faces, (size, size))[0]
    rast = rast[0].flip(0)  # its first row is the lowest

    ids = dr.triangle_ids(rast).long()
    a, b, c = points[mesh.faces[(ids - 1).clamp(min=0)].long()].unbind(2)
    surface = c + rast[..., :1] * (a - c) + rast[..., 1:2] * (b - c)
    normals = torch.nn.functional.normalize(torch.linalg.cross(a - c, b - c), dim=2, eps=1e-30)
    # A generated mesh has no reliable winding, so each face shows the side that the camera sees.
    normals = torch.where((normals * surface).sum(2, keepdim=True) > 0, -normals, normals)

    nearness = 0.55 + 0.45 * (surface[..., 2:] + _DISTANCE)
    panels = torch.stack([torch.ones_like(a), nearness.expand_as(a), normals / 2 + 0.5])
    panels *= 255 * (ids > 0)[..., None]
    return panels.round().clamp(0, 255).byte().flatten(0, 1)
