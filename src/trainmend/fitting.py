"""Finds the form of a series that a given release takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from trainmend import patching
from trainmend.errors import SetupError
from trainmend.packages import Package
from trainmend.series import Patch


@dataclass(frozen=True)
class Fit:
    made_for: str
    """The release whose hooks are used."""
    patches: tuple[Patch, ...]
    contents: dict[str, bytes]
    """Each file that is changed or added, as it is afterwards."""


def read_touched(package: Package, tree: Path) -> dict[str, bytes]:
    return {name: (tree / name).read_bytes() for name in package.touched if (tree / name).is_file()}


def forms(package: Package, version: str) -> list[tuple[str, tuple[Patch, ...]]]:
    """The series and its variants: from the newest that is not after `version` down, then up."""
    known = {Version(package.release.version): package.patches}
    known |= {variant.version: variant.port(package.patches) for variant in package.variants}
    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        release = Version(package.release.version)
    earlier = sorted((each for each in known if each <= release), reverse=True)
    later = sorted(each for each in known if each > release)
    return [(str(each), known[each]) for each in earlier + later]


def fit(package: Package, version: str, originals: Mapping[str, bytes]) -> Fit:
    base, errors = f"{package.name} {version}", []
    for made_for, patches in forms(package, version):
        try:
            return Fit(made_for, patches, patching.applied(patches, originals, base))
        except SetupError as error:
            errors.append(error)
    raise errors[0]
