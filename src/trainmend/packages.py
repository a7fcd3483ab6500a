"""A patched package: its pinned release (`package.toml`) and its series."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from trainmend import series
from trainmend.series import Patch
from trainmend.settings import Settings


@dataclass(frozen=True)
class Release:
    """A version on the registry, with the hash of each of its wheels that we accept."""

    distribution: str
    version: str
    sha256: tuple[str, ...]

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
    patches: tuple[Patch, ...]

    @property
    def local_version(self) -> str:
        return f"{self.release.version}+trainmend.{self.revision}"


def read_release(settings: Settings, distribution: str | None, *, hashed: bool = True) -> Release:
    version = settings.get("release", str)
    try:
        Version(version)
    except InvalidVersion:
        raise settings.error("release", f"must be a version, not {version!r}") from None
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
        tested=settings.strings("tested"),
        no_wheel=settings.get("no_wheel", str, ""),
        installed=installed,
        patches=series.load(folder),
    )
    if installed and not package.no_wheel:
        raise settings.error("no_wheel", "must give the reason when `installed` is true")
    settings.close()
    return package
