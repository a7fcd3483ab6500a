"""A git repository in which a series is edited as source: the release, then a commit a patch."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.version import Version

from trainmend import files, installs, patching, series
from trainmend.errors import SetupError
from trainmend.packages import Package
from trainmend.patching import git

BASE = "release"
# Little context lets one patch span upstream versions; the rest keeps a refresh free of noise.
_STABLE_FORMAT = ("--unified=1", "--zero-commit", "--no-signature", "--no-numbered", "--no-renames")


def folder_for(package: Package, root: Path, version: Version | None) -> Path:
    if version == Version(package.release.version):
        raise SetupError(f"{version} is the release of the series itself; leave out --release")
    return root / "edit" / (f"{package.name}-{version}" if version else package.name)


def create(package: Package, folder: Path, lay_out_release: Callable[[Path], None]) -> None:
    with started(package, folder, lay_out_release) as tree:
        patching.apply(package.patches, tree, package.release.requirement, commit=True)


@contextmanager
def started(
    package: Package, folder: Path, lay_out_release: Callable[[Path], None]
) -> Iterator[Path]:
    """Yields a repository of the release, which becomes `folder` if the block succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        tree = Path(scratch) / folder.name
        tree.mkdir()
        lay_out_release(tree)
        git(tree, "init", "--quiet", "--template=", "--initial-branch=series")
        files.write_bytes(tree / ".git/info/exclude", b"__pycache__/\n.*_cache/\n*~\n.*.sw?\n")
        git(tree, "add", "--all", "--force")
        git(tree, "commit", "--quiet", "--message", folder.name)
        git(tree, "tag", BASE)
        yield tree
        _remember(tree, package.patches)
        tree.rename(folder)


def require_current(package: Package, folder: Path) -> None:
    """Refuses a workspace that would overwrite patches changed since, as by `git pull`."""
    record = folder / ".git" / "trainmend-series"
    if not record.is_file():
        raise SetupError(f"{folder} is not a workspace; make one with `trainmend edit`")
    if record.read_bytes() != _describe(package.patches):
        raise SetupError(
            f"the patches in {package.folder} have changed since {folder} was made. Move that "
            f"folder aside, run `trainmend edit {package.name}` and carry your edits over."
        )


def refresh(package: Package, folder: Path, number: int | None) -> list[Path]:
    """Folds uncommitted edits into a patch and rewrites the series. Returns what changed."""
    require_current(package, folder)
    if any((folder / ".git" / name).exists() for name in ("rebase-merge", "rebase-apply")):
        raise SetupError(f"finish or abort the rebase in {folder} first")
    _fold_edits(folder, number)

    with tempfile.TemporaryDirectory() as scratch:
        git(folder, "format-patch", "--quiet", *_STABLE_FORMAT, "-o", scratch, BASE)
        written = sorted(Path(scratch).iterdir())
        if not written:
            raise SetupError(f"{folder} has no commit after `{BASE}`; nothing was written")
        # A patch keeps its file name for as long as it keeps its place and case: cases cite it.
        names = {(patch.path.name[:4], patch.case): patch.path.name for patch in package.patches}
        fresh = []
        for path in written:
            patch = series.parse(package.folder / path.name.lower(), path.read_bytes())
            name = names.get((path.name[:4], patch.case), patch.path.name)
            fresh.append(series.parse(package.folder / name, patch.data))

    old = {patch.path: patch.data for patch in package.patches}
    changed = [patch for patch in fresh if old.get(patch.path) != patch.data]
    for patch in changed:
        files.write_bytes(patch.path, patch.data)
    removed = sorted(old.keys() - {patch.path for patch in fresh})
    for path in removed:
        path.unlink()
    _remember(folder, tuple(fresh))
    return [*(patch.path for patch in changed), *removed]


def copy_sources(package: Package, site: Path, tree: Path) -> None:
    """Lays out an installed package's Python files, leaving its binaries behind."""
    for source in (site / package.module.partition(".")[0]).rglob("*.py"):
        target = tree / source.relative_to(site)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    for name in package.touched:
        (tree / name).unlink(missing_ok=True)
    for name, data in installs.original_contents(package, site).items():
        files.write_bytes(tree / name, data)


def _fold_edits(folder: Path, number: int | None) -> None:
    commits = git(folder, "rev-list", "--reverse", f"{BASE}..HEAD").split()
    if number is not None and number > len(commits):
        raise SetupError(f"there is no patch {number}: the series has {len(commits)}")
    if not git(folder, "status", "--porcelain"):
        return
    if not commits:
        raise SetupError(f"commit the first patch in {folder} with git, then refresh")
    if number is None and len(commits) > 1:
        raise SetupError("the series has several patches; say which takes the edits with --patch N")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", f"--fixup={commits[(number or 1) - 1]}")
    try:
        git(folder, "rebase", "--quiet", "--interactive", "--autosquash", BASE)
    except SetupError:
        git(folder, "rebase", "--abort")
        git(folder, "reset", "--quiet", "HEAD^")
        raise SetupError(
            f"the edits conflict with a later patch; they are still in {folder}, uncommitted"
        ) from None


def _describe(patches: tuple[series.Patch, ...]) -> bytes:
    return json.dumps([patch.sha256 for patch in patches]).encode()


def _remember(folder: Path, patches: tuple[series.Patch, ...]) -> None:
    files.write_bytes(folder / ".git" / "trainmend-series", _describe(patches))
