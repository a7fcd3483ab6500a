"""Tells what state an installed package is in, and what stands in the way of changing it."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from trainmend import fitting, records, sbom, sightings
from trainmend.errors import SetupError
from trainmend.installs import Install
from trainmend.journal import Entries, Journal, fingerprint
from trainmend.series import Patch


class State(StrEnum):
    ORIGINAL = "original"
    PATCHED = "patched"
    WHEEL = "wheel"
    OUTDATED = "outdated"
    REPLACED = "replaced"
    INTERRUPTED = "interrupted"
    EDITED = "edited"
    DAMAGED = "damaged"
    EDITABLE = "editable"
    UNRECORDED = "unrecorded"


@dataclass(frozen=True)
class Condition:
    state: State
    detail: str = ""
    is_stuck: bool = False
    """Neither `apply` nor `revert` can change it; the detail says what can."""

    @property
    def is_protected(self) -> bool:
        return self.state in (State.PATCHED, State.WHEEL)


def series_hash(patches: Sequence[Patch]) -> str:
    """Of the diffs alone: a reworded message changes nothing that is installed."""
    diffs = b"".join(diff.data for patch in patches for diff in patch.diffs)
    return hashlib.sha256(diffs).hexdigest()


def examine(install: Install) -> Condition:
    if install.editable:
        detail = (
            f"it is an editable install or a source folder, in {install.site}. Apply the patches "
            f"there with git: see `trainmend export {install.package.name}`"
        )
        return Condition(State.EDITABLE, detail, is_stuck=True)
    if install.dist_info is None:
        detail = (
            f"no RECORD in {install.site} lists its files, so edits cannot be seen and an "
            "uninstall would leave ours behind. Install it with pip or uv"
        )
        return Condition(State.UNRECORDED, detail, is_stuck=True)

    journal = Journal(install.dist_info)
    try:
        entries = journal.read()
    except SetupError as error:
        return _to_reinstall(install, State.DAMAGED, str(error))
    if edited := _edited(install, install.dist_info, entries):
        since = "patched" if entries and edited[0] in entries.after else "installed"
        problem = f"{install.site / edited[0]} was edited or removed after it was {since}"
        return _to_reinstall(install, State.EDITED, f"{problem}. Save your changes")
    if entries and (lost := journal.lost_originals(entries)):
        return _to_reinstall(install, State.DAMAGED, f"the saved original of {lost[0]} is lost")
    if journal.folder.exists():
        return _of_journal(install, journal, entries)
    if install.version.partition("+")[2].startswith("trainmend."):
        return _of_wheel(install, install.dist_info)
    if earlier := sightings.patched_version(install):
        return _replaced(install, earlier)
    return Condition(State.ORIGINAL)


def untested(install: Install) -> str:
    package = install.package
    if package.is_tested(install.version):
        return ""
    tested = ", ".join(package.tested or [package.release.version])
    return (
        f"this version is untested; the tested ones are {tested}. To patch it if the hooks "
        f"match exactly, run `{install.command('apply')} --allow-untested`"
    )


def unwritable(install: Install) -> str:
    assert install.dist_info
    journal = Journal(install.dist_info)
    entries = journal.read()
    paths = [
        install.site / name
        for name in (*install.package.touched, *(entries.after if entries else ()))
    ]
    folders = {_nearest_folder(path.with_name("__pycache__")) for path in paths}
    folders |= {_nearest_folder(path.parent) for path in paths}
    folders |= {install.dist_info, _nearest_folder(journal.folder / "originals")}
    for folder in sorted(folders):
        if not folder.resolve().is_relative_to(install.site.resolve()):
            return f"{folder} leads by a link to {folder.resolve()}, which others may share"
    for path in sorted(folders) + [p for p in paths if p.is_file() and not p.is_symlink()]:
        # The mode counts too: root can write to what was made read-only on purpose.
        if not path.stat().st_mode & 0o222 or (path in folders and not os.access(path, os.W_OK)):
            return (
                f"{path} is read-only. Run this as its owner, or install the package into a "
                "virtual environment of your own and patch that"
            )
    return ""


def obstacle(install: Install, condition: Condition) -> str:
    """Why a plain `apply` would refuse an unprotected package; empty if it would not."""
    return condition.detail if condition.is_stuck else untested(install) or unwritable(install)


def _edited(install: Install, dist_info: Path, entries: Entries | None) -> list[str]:
    ours = entries.after if entries else {}
    rows = records.read(dist_info / "RECORD")
    return [
        name
        for name in sorted({*ours, *install.package.touched})
        if (
            fingerprint(install.site / name) not in (entries.before[name], ours[name])
            if entries and name in ours
            else name in rows and not records.matches(rows[name], install.site / name)
        )
    ]


def _of_journal(install: Install, journal: Journal, entries: Entries | None) -> Condition:
    if journal.is_complete and not journal.is_recorded:
        return _replaced(install, install.version)
    if not (
        entries
        and journal.is_complete
        and all(fingerprint(install.site / name) == new for name, new in entries.after.items())
    ):
        return Condition(State.INTERRUPTED, "partly patched; `apply` or `revert` puts that right")
    forms = fitting.forms(install.package, install.version)
    if entries.series not in (series_hash(patches) for _, patches in forms):
        return Condition(State.OUTDATED, "patched in place with another revision of the series")
    return Condition(State.PATCHED, "in place")


def _of_wheel(install: Install, dist_info: Path) -> Condition:
    patches = install.package.patches
    carried = {fingerprint(dist_info / sbom.patch_path(patch)) for patch in patches}
    if carried == {patch.sha256 for patch in patches}:
        return Condition(State.WHEEL, "installed from a patched wheel")
    return _to_reinstall(install, State.OUTDATED, "a patched wheel of another revision")


def _replaced(install: Install, earlier: str) -> Condition:
    what = "reinstalled" if earlier == install.version else f"upgraded or downgraded from {earlier}"
    return Condition(State.REPLACED, f"{what} since it was patched, which removed the patches")


def reinstall_advice(install: Install) -> str:
    version, _, local = install.version.partition("+")
    is_from_registry = install.distribution == install.package.name and not (
        install.package.no_wheel or (local and not local.startswith("trainmend."))
    )
    if not is_from_registry:
        return f"reinstall {install.distribution} {install.version} from where you got it"
    pip = [install.python, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    return f"reinstall it with `{shlex.join([*pip, f'{install.distribution}=={version}'])}`"


def _to_reinstall(install: Install, state: State, problem: str) -> Condition:
    return Condition(state, f"{problem}; {reinstall_advice(install)}", is_stuck=True)


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())
