"""Finds the copy of a package that an interpreter imports, and the distribution that owns it."""

import contextlib
import json
import shlex
import sys
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

from trainmend import files, fitting, records
from trainmend.errors import SetupError
from trainmend.interpreters import Interpreter
from trainmend.journal import Journal
from trainmend.packages import Package


@dataclass(frozen=True)
class Install:
    package: Package
    python: str
    site: Path
    dist_info: Path | None
    """None if no installer's RECORD lists its files."""
    distribution: str
    version: str
    editable: bool

    @property
    def title(self) -> str:
        return f"{self.package.name} {self.version}".strip()

    def command(self, name: str) -> str:
        """The trainmend command of that name for this copy."""
        target = [] if self.python == sys.executable else ["--python", self.python]
        return shlex.join(["trainmend", name, self.package.name, *target])


def find(package: Package, python: Interpreter) -> Install | None:
    """By its files, not by name: a package may be built or repacked under any name."""
    if package.module not in python.origins:
        return None
    origin, parts = Path(python.origins[package.module]), package.module.split(".")
    site = origin.parents[min(len(parts), len(origin.parents) - 1)]
    if owner := _owner(package, site):
        name, version = _metadata(owner, "name"), _metadata(owner, "version")
        return Install(package, python.executable, site, owner, name, version, _is_editable(owner))
    version = python.distributions.get(package.name, "")
    editable = site.name not in ("site-packages", "dist-packages")
    return Install(package, python.executable, site, None, package.name, version, editable)


def version_in(package: Package, site: Path) -> str:
    owner = _owner(package, site)
    return _metadata(owner, "version") if owner else package.release.version


def original_contents(package: Package, site: Path) -> dict[str, bytes]:
    """The files that the series touches as the release has them, even if `apply` has run."""
    contents = fitting.read_touched(package, site)
    if owner := _owner(package, site):
        for name, data in Journal(owner).originals().items():
            if data is None:
                contents.pop(name, None)
            else:
                contents[name] = data
    return contents


def _metadata(dist_info: Path, key: str) -> str:
    return str(PathDistribution(dist_info).metadata.json.get(key, ""))


def _owner(package: Package, site: Path) -> Path | None:
    folder = package.module.replace(".", "/")
    origin, claims = f"{folder}/__init__.py", {}
    for record in sorted(site.glob("*.dist-info/RECORD")):
        with contextlib.suppress(OSError):
            if origin.encode() in record.read_bytes() and origin in (rows := records.read(record)):
                claims[record.parent] = rows
    if len(claims) < 2:
        return next(iter(claims), None)

    # `pip install --ignore-installed` and `--target` leave the old release's RECORD behind.
    wrong = {
        dist_info: sum(
            not records.matches(row, site / name)
            for name, row in rows.items()
            if name.startswith(f"{folder}/") and name.endswith(".py")
        )
        for dist_info, rows in claims.items()
    }
    best = [dist_info for dist_info in claims if wrong[dist_info] == min(wrong.values())]
    if len(best) > 1:
        names = " and ".join(dist_info.name for dist_info in best)
        raise SetupError(f"{site / folder} belongs to {names} alike; uninstall both, install one")
    return best[0]


def _is_editable(dist_info: Path) -> bool:
    try:
        source = json.loads(files.read_text(dist_info / "direct_url.json"))
        return bool(source["dir_info"]["editable"])
    except (KeyError, OSError, SetupError, TypeError, ValueError):
        return False
