"""Takes a mesh in any of its forms, and refuses one that cannot be drawn."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fixed_scripts.snapshot import mesh_files
from fixed_scripts.snapshot.errors import MeshError

# Indexing makes a 64-bit copy of the indices, and a training job has little memory to spare.
_FACES_AT_ONCE = 2**22


class Mesh(NamedTuple):
    vertices: torch.Tensor
    faces: torch.Tensor


def checked(source: Any) -> Mesh:
    """From a file, a (vertices, faces) pair, or an object with those attributes."""
    if isinstance(source, str | os.PathLike):
        source = mesh_files.read(Path(source))
    elif hasattr(source, "vertices"):
        source = source.vertices, getattr(source, "faces", ())
    elif hasattr(source, "graph"):
        source = mesh_files.flatten(source)
    if not (isinstance(source, tuple | list) and len(source) == 2):
        raise MeshError(f"a {type(source).__name__} is not a file, a mesh or (vertices, faces)")
    vertices, faces = _tensor(source[0], "vertices"), _tensor(source[1], "faces")

    if not (vertices.numel() and faces.numel()):
        raise MeshError(
            f"it is empty: {vertices.numel() // 3:,} vertices, {faces.numel() // 3:,} triangles"
        )
    for name, tensor in ("vertices", vertices), ("faces", faces):
        if tensor.shape[1:] != (3,):
            raise MeshError(f"its {name} have the shape {list(tensor.shape)}, not [N, 3]")
    if faces.is_floating_point() or faces.dtype == torch.bool:
        raise MeshError(f"its faces are {faces.dtype}, not integers")
    if faces.dtype != torch.int32:
        faces = faces.long()

    if (bad := ~vertices.isfinite().all(1)).any():
        row = _first(bad)
        raise MeshError(
            f"{int(bad.sum()):,} of its vertices are not finite; "
            f"vertex {row} is {vertices[row].tolist()}"
        )
    if (bad := ((faces < 0) | (faces >= len(vertices))).any(1)).any():
        row = _first(bad)
        raise MeshError(
            f"{int(bad.sum()):,} of its triangles have an index outside 0 to {len(vertices) - 1}; "
            f"triangle {row} is {faces[row].tolist()}"
        )
    return Mesh(vertices, faces)


def framed(mesh: Mesh, device: torch.device) -> Mesh:
    """As the rasterizer takes it, and with its triangles just inside the unit sphere."""
    faces = mesh.faces.to(device, torch.int32).contiguous()
    precision = torch.promote_types(mesh.vertices.dtype, torch.float32)
    vertices = mesh.vertices.to(device).to(precision)
    is_used = torch.zeros(len(vertices), dtype=torch.bool, device=device)
    for part in faces.split(_FACES_AT_ONCE):
        is_used[part.long()] = True

    low, high = vertices[is_used].aminmax(dim=0)
    half_extent = (high / 2 - low / 2).max()
    if half_extent == 0:
        raise MeshError("all its triangles lie in one point")
    # Before the cast to 32 bits, which would ruin a mesh that lies far from the origin.
    vertices = ((vertices - (low / 2 + high / 2)) / half_extent).float()
    vertices.masked_fill_(~is_used[:, None], 0)
    return Mesh(vertices / vertices.norm(dim=1).max(), faces)


def _tensor(values: Any, name: str) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.detach()
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))
    except (TypeError, ValueError):
        raise MeshError(f"its {name} are not an array of numbers") from None


def _first(flags: torch.Tensor) -> int:
    return int(flags.nonzero()[0])
