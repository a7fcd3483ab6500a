"""Which files the command reads, and where their sheets go."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fixed_scripts.common.errors import InputError


def plan(files: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each file's sheet. Files of one name stay apart by their folders, or by their endings."""
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a folder" if file.is_dir() else f"there is no file {file}")
    # Not resolved, so that a link keeps its own name.
    sources = {Path(os.path.normpath(file.absolute())): file for file in files}
    if out.suffix.lower() == ".png":
        if len(sources) > 1:
            raise InputError(f"--out must be a folder for {len(sources)} meshes, not {out}")
        return {files[0]: out}
    if out.exists() and not out.is_dir():
        raise InputError(f"--out must be a folder or a .png file, not {out}")

    root = os.path.commonpath([source.parent for source in sources])
    uses = Counter(source.with_suffix("") for source in sources)
    sheets = {}
    for source, file in sources.items():
        stem = source.with_suffix("")
        name = source if uses[stem] > 1 or stem in sources else stem
        sheets[file] = out / f"{name.relative_to(root)}.png"
    return sheets


def make_demo(folder: Path) -> Path:
    try:
        import trimesh
    except ModuleNotFoundError:
        raise InputError("the demo needs trimesh; run `pip install trimesh`") from None
    ring = trimesh.creation.torus(1.0, 0.25, major_sections=256, minor_sections=64)
    box = trimesh.creation.box([0.5, 0.5, 1.6]).apply_translation([0, 0, 0.4])
    path = folder / "ring.ply"
    try:
        folder.mkdir(exist_ok=True)
        (ring + box).export(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path
