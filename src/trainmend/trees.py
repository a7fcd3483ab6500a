"""Original and patched copies of a package, ready to go first on an interpreter's path."""

import shutil
import zipfile
from pathlib import Path, PurePosixPath

from trainmend import cache, files, patching, progress
from trainmend.packages import Package


def unpacked(wheel: Path) -> Path:
    label = "-".join(wheel.name.split("-")[:2])
    return cache.folder("trees", label, files.sha256(wheel), lambda tree: unpack(wheel, tree))


def patched(package: Package, wheel: Path) -> Path:
    def build(tree: Path) -> None:
        with progress.working(f"patching {package.release.requirement}"):
            unpack(wheel, tree)
            patching.apply(package.patches, tree, package.release.requirement)

    inputs = [files.sha256(wheel), *(patch.sha256 for patch in package.patches)]
    return cache.folder("trees", f"{package.name}-{package.release.version}-patched", inputs, build)


def mirrored(package: Package, site: Path, *, patch: bool) -> Path:
    """Links to an installed package, with private copies of the files that its series touches."""
    touched = sorted({name for entry in package.patches for name in entry.touched})
    top = package.module.partition(".")[0]

    def build(tree: Path) -> None:
        _mirror(site, tree, PurePosixPath(top), touched)
        if patch:
            patching.apply(package.patches, tree, f"the {package.name} in {site}")

    inputs = [
        str(site),
        (site / top).stat().st_mtime_ns,
        {name: files.sha256(site / name) for name in touched if (site / name).exists()},
        [entry.sha256 for entry in package.patches if patch],
    ]
    return cache.folder("trees", f"{package.name}-installed{'-patched' * patch}", inputs, build)


def copied(package: Path) -> Path:
    """Our own package alone: its parent may be a site-packages folder, with a torch of its own."""

    def build(tree: Path) -> None:
        shutil.copytree(package, tree / package.name, ignore=shutil.ignore_patterns("__pycache__"))

    return cache.folder("trees", package.name, files.sha256_of_source(package), build)


def unpack(wheel: Path, tree: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            path = Path(archive.extract(entry, tree))
            if entry.external_attr >> 16 & 0o100:
                path.chmod(path.stat().st_mode | 0o100)


def _mirror(site: Path, tree: Path, name: PurePosixPath, touched: list[str]) -> None:
    if str(name) in touched:
        shutil.copyfile(site / name, tree / name)
    elif any(name in PurePosixPath(path).parents for path in touched):
        (tree / name).mkdir()
        for child in (site / name).iterdir():
            if child.name != "__pycache__":
                _mirror(site, tree, name / child.name, touched)
    else:
        (tree / name).symlink_to(site / name)
