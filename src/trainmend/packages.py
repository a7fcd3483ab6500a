"""A patched package: its pinned release (`package.toml`) and its series."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from trainmend import series, variants
from trainmend.series import Patch
from trainmend.settings import Settings
from trainmend.variants import Variant


@dataclass(frozen=True)
class Release:
    """A version on the registry, with the hash of each of its wheels that we accept."""

    distribution: str
    version: str
    sha256: tuple[str, ...]
    pinned: bool = True
    """False for a release that is only being tried, and so has no recorded hash."""

    def accepts(self, sha256: str) -> bool:
        return sha256 in self.sha256 or not self.pinned

    @property
    def requirement(self) -> str:
        return f"{self.distribution}=={self.version}"


@dataclass(frozen=True)
class Package:
    name: str
    folder: Path
    release: Release
    module: str
    revision: int
    repo: str
    commit: str
    licence: str
    tested: tuple[str, ...]
    no_wheel: str
    """Why no wheel is built; empty if one is."""
    installed: bool
    """The base is the copy that the user has installed, not a download."""
    smallest_platform: str
    """Whose wheels are read to try other releases, if ours are too large; may be empty."""
    patches: tuple[Patch, ...]
    variants: tuple[Variant, ...] = ()

    @property
    def local_version(self) -> str:
        return f"{self.release.version}+trainmend.{self.revision}"

    @property
    def touched(self) -> list[str]:
        """Every file that the series changes or adds, in any release."""
        names = {name for patch in self.patches for name in patch.touched}
        return sorted(names | {diff.name for variant in self.variants for diff in variant.diffs})

    def is_tested(self, version: str) -> bool:
        """A build of a tested release counts: 2.11.0+cu130, or a container's 2.5.0a0+872d972."""
        try:
            found = Version(version)
        except InvalidVersion:
            return False
        is_source_build = found.local and found.pre == ("a", 0)
        release = Version(found.base_version if is_source_build else found.public)
        return release in map(Version, (self.release.version, *self.tested))


def read_release(settings: Settings, distribution: str | None, *, hashed: bool = True) -> Release:
    version = _checked_version(settings, "release", settings.get("release", str))
    hashes = tuple(digest.lower() for digest in settings.strings("sha256"))
    if (hashed and not hashes) or not all(re.fullmatch("[0-9a-f]{64}", d) for d in hashes):
        raise settings.error("sha256", "must list the hash of each wheel, 64 hex digits each")
    name = settings.matching("distribution", r"\w[\w.-]*", "a registry name", distribution)
    return Release(name, version, hashes)


def load(folder: Path) -> Package:
    settings = Settings.load(folder / "package.toml")
    installed = settings.get("installed", bool, False)
    package = Package(
        name=folder.name,
        folder=folder,
        release=read_release(settings, folder.name, hashed=not installed),
        module=settings.matching("module", r"\w+(\.\w+)*", "an import name", folder.name),
        revision=settings.at_least("revision", 1),
        repo=settings.get("repo", str),
        commit=settings.matching("commit", "[0-9a-f]{40}", "a full commit id", ""),
        licence=settings.get("licence", str),
        tested=tuple(_checked_version(settings, "tested", v) for v in settings.strings("tested")),
        no_wheel=settings.get("no_wheel", str, ""),
        installed=installed,
        smallest_platform=settings.matching("smallest_platform", r"\w+", "a platform tag", ""),
        patches=series.load(folder),
        variants=variants.load(folder),
    )
    if installed and not package.no_wheel:
        raise settings.error("no_wheel", "must give the reason when `installed` is true")
    settings.close()
    return package


def _checked_version(settings: Settings, key: str, version: str) -> str:
    try:
        Version(version)
    except InvalidVersion:
        raise settings.error(key, f"must be a version, not {version!r}") from None
    return version
