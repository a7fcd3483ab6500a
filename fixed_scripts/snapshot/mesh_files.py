"""Reads the triangles of a PLY, OBJ or GLB file, and none of its textures."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fixed_scripts.common import textfiles
from fixed_scripts.common.errors import InputError
from fixed_scripts.snapshot.errors import MeshError

KINDS = ("ply", "obj", "glb")

Arrays = tuple[NDArray[np.float64], NDArray[np.int64]]


def read(path: Path) -> Arrays:
    try:
        import trimesh
    except ModuleNotFoundError:
        raise InputError("reading a mesh file needs trimesh; run `pip install trimesh`") from None

    kind = path.suffix.lower().removeprefix(".")
    if kind not in KINDS:
        raise MeshError(f"its name does not end in .{', .'.join(KINDS)}")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MeshError(f"it cannot be read: {error.strerror}") from None
    if not data:
        raise MeshError("it is empty: the file has 0 bytes")

    if kind == "obj":
        data = _plain_obj(data)
    elif kind == "ply" and re.search(rb"format\s+ascii", data[:1024].replace(b"\0", b"")):
        data = _plain_ply(data)
    try:
        # Processing would drop the very faults that are to be reported.
        scene = trimesh.load_scene(io.BytesIO(data), kind, process=False, skip_materials=True)
    except Exception as error:  # trimesh has no error of its own
        hint = "; a face may name a missing vertex" if isinstance(error, IndexError) else ""
        raise MeshError(
            f"it is not a valid {kind.upper()} file ({type(error).__name__}: {error}){hint}"
        ) from None
    return flatten(scene)


def flatten(scene: Any) -> Arrays:
    """Every placed copy of every mesh in a trimesh scene, as one."""
    parts = []
    for node in scene.graph.nodes_geometry:
        placement, name = scene.graph[node]
        part = scene.geometry[name]
        if len(getattr(part, "faces", ())):
            parts.append((name, part, placement))

    vertices, faces, offset = [np.empty((0, 3))], [np.empty((0, 3), np.int64)], 0
    for name, part, placement in parts:
        if part.vertices.shape[1:] != (3,) or part.faces.shape[1:] != (3,):
            raise MeshError("it does not hold triangles in three dimensions")
        # Once joined, a bad index would point into the next part.
        if len(parts) > 1 and not 0 <= part.faces.min() <= part.faces.max() < len(part.vertices):
            raise MeshError(f"its part {name!r} has an index outside 0 to {len(part.vertices) - 1}")
        with np.errstate(all="ignore"):
            vertices.append(part.vertices @ placement[:3, :3].T + placement[:3, 3])
        faces.append(part.faces + offset)
        offset += len(part.vertices)
    return np.concatenate(vertices), np.concatenate(faces)


def _plain_text(data: bytes) -> str:
    """trimesh passes over a line that starts with a BOM or a blank, and so shifts every index."""
    text = data.decode(textfiles.encoding(data), errors="replace")
    return re.sub(r"\n\s+", "\n", text.replace("\r", "\n").replace("\t", " ")).strip() + "\n"


def _plain_obj(data: bytes) -> bytes:
    text = re.sub(r"#.*", "", _plain_text(data)).replace("\\\n", " ")
    if face := re.search(r"^f.* 0+[ /\n]", text, re.MULTILINE):
        line = text[face.start() : text.index("\n", face.start())]
        raise MeshError(f"OBJ counts vertices from 1, but it has the face {line[:80]!r}")
    if re.search(r"^f.* -", text, re.MULTILINE):
        text = "\n".join(_counted_from_the_start(text.split("\n")))
    return text.encode()


def _counted_from_the_start(lines: list[str]) -> Iterator[str]:
    """A negative index counts back from its own line, where trimesh counts from the last vertex."""
    vertices = 0
    for line in lines:
        vertices += line.startswith("v ")
        if not line.startswith("f "):
            yield line
            continue
        try:
            indices = [int(corner.partition("/")[0]) for corner in line.split()[1:]]
        except ValueError:
            raise MeshError(f"it has the face {line[:80]!r}, which is not all indices") from None
        if min(indices, default=0) < -vertices:
            raise MeshError(f"the face {line[:80]!r} counts back past the first vertex")
        yield "f " + " ".join(str(i + vertices + 1 if i < 0 else i) for i in indices)


def _plain_ply(data: bytes) -> bytes:
    text = _plain_text(data)
    header = text[: text.find("\nend_header")]
    promised = sum(map(int, re.findall(r"\nelement +\S+ +(\d{1,18})", header)))
    if (rows := text.count("\n") - header.count("\n") - 2) < promised:
        raise MeshError(f"it is cut short: it has {max(rows, 0):,} of its {promised:,} rows")
    return text.encode()
