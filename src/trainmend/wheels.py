"""Repacks a release with its series as a wheel with a local version."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from trainmend import cache, files, sbom, trees, wheelfile
from trainmend.packages import Package

CONSTRAINTS = "constraints.txt"
_LICENCE_FILE = re.compile(r"(?i)[^/]+\.dist-info/.*(licen[cs]e|copying)")


def obstacle(original: Path) -> str:
    """Why this release must not be repacked, if there is a reason."""
    with zipfile.ZipFile(original) as archive:
        if any(map(_LICENCE_FILE.match, archive.namelist())):
            return ""
    return "upstream's wheel carries no licence file, so it cannot be passed on"


def build(package: Package, original: Path, out: Path) -> Path:
    tree = trees.patched(package, original)
    name, version, tags = original.name.split("-", 2)
    # The dist-info and data folders are named after the version.
    versioned = re.compile(rf"^([^/]+)-{re.escape(version)}\.(dist-info|data)/")

    contents, executable = {}, set()
    for path in cache.contents(tree):
        renamed = versioned.sub(rf"\g<1>-{package.local_version}.\g<2>/", path)
        contents[renamed] = (tree / path).read_bytes()
        if (tree / path).stat().st_mode & 0o100:
            executable.add(renamed)

    metadata = next(path for path in contents if re.fullmatch(r"[^/]+\.dist-info/METADATA", path))
    dist_info = metadata.partition("/")[0]
    version_line = f"Version: {package.local_version}".encode()
    contents[metadata] = re.sub(rb"(?m)^Version: \S+", version_line, contents[metadata], count=1)
    contents[f"{dist_info}/{sbom.PATH}"] = sbom.describe(package, files.sha256(original))
    for patch in package.patches:
        contents[f"{dist_info}/{sbom.patch_path(patch)}"] = patch.data

    wheel = out / f"{name}-{package.local_version}-{tags}"
    wheelfile.write(wheel, dist_info, contents, executable)
    return wheel


def write_constraints(packages: Sequence[Package], out: Path) -> Path:
    """Pins the full versions: to pip, an installed original already satisfies the plain one."""
    path = out / CONSTRAINTS
    pins = {canonicalize_name(p.release.distribution): p.local_version for p in packages}
    with cache.lock("constraints", f"writing {CONSTRAINTS}"):
        earlier = files.read_text(path).splitlines() if path.exists() else []
        kept = [line for line in earlier if _pinned_name(line) not in pins]
        lines = [*kept, *(f"{name}=={version}" for name, version in pins.items())]
        files.write_bytes(path, "".join(f"{line}\n" for line in lines).encode())
    return path


def _pinned_name(line: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0])
