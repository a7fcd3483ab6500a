"""The only module that applies patches. It never applies with fuzz."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainmend import files, hunks, processes
from trainmend.errors import SetupError
from trainmend.series import Diff, Patch

_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "trainmend"), ("EMAIL", "patches@trainmend.invalid"))
}


def git(tree: Path, *args: str | Path, stdin: bytes = b"") -> str:
    """Runs git on `tree` alone, whatever repository encloses it and however git is configured."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    env |= _IDENTITY | {
        # Inside another repository, `git apply` skips our files and exits 0.
        "GIT_CEILING_DIRECTORIES": str(tree.resolve().parent),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_EDITOR": "true",
        "LC_ALL": "C",
    }
    # A background `git gc` would be cut short along with the command that started it.
    options = ["-c", "gc.auto=0", "-c", f"core.attributesFile={os.devnull}"]
    finished = processes.run(["git", *options, *args], cwd=tree, env=env, stdin=stdin)
    if finished.status:
        raise SetupError((finished.stderr or finished.stdout).strip())
    return finished.stdout


def apply(patches: Sequence[Patch], tree: Path, base: str, *, commit: bool = False) -> None:
    """Applies the series to `tree`, as commits if asked. `base` names the tree in messages."""
    command = ["am", "--keep-cr"] if commit else ["apply"]
    for patch in patches:
        before = _read(tree, patch.touched)
        try:
            git(tree, *command, "--whitespace=nowarn", stdin=patch.data)
        except SetupError as error:
            detail = "".join(f"\n  {line}" for line in str(error).splitlines())
            raise SetupError(f"{patch.path} does not apply to {base}:{detail}") from None
        for name, content in _read(tree, patch.touched).items():
            if content == before[name]:
                raise SetupError(f"{patch.path} names {name} but left it unchanged in {base}")


def applied(
    patches: Sequence[Patch], originals: Mapping[str, bytes], base: str
) -> dict[str, bytes]:
    """The files that the series changes or adds. It needs no git, which a container may lack."""
    contents: dict[str, bytes] = {}
    for patch in patches:
        for diff in patch.diffs:
            before = b"" if diff.is_new else contents.get(diff.name, originals.get(diff.name))
            try:
                contents[diff.name] = _edited(before, diff)
            except SetupError as error:
                raise SetupError(f"{patch.path} does not apply to {base}: {error}") from None
    return contents


def apply_what_fits(patches: Sequence[Patch], tree: Path) -> None:
    """Leaves each hunk that does not fit in NAME.rej, for a person to place."""
    for diff in (diff for patch in patches for diff in patch.diffs):
        try:
            git(tree, "apply", "--reject", "--whitespace=nowarn", stdin=diff.data)
        except SetupError:
            if not (reject := tree / f"{diff.name}.rej").exists():  # the whole file has moved
                files.write_bytes(reject, diff.data)


def _edited(before: bytes | None, diff: Diff) -> bytes:
    if before is None:
        raise SetupError(f"it has no {diff.name}")
    lines, done = hunks.split_lines(before), 0
    after: list[bytes] = []
    for hunk in hunks.parse(diff):
        # git would take the nearest of several places; in another release, that is a guess.
        if len(places := hunk.places(lines, done)) != 1:
            where = f"in {len(places)} places" if places else "nowhere"
            raise SetupError(f"the hunk for line {hunk.start + 1} of {diff.name} matches {where}")
        after += [*lines[done : places[0]], *hunk.new]
        done = places[0] + len(hunk.old)
    return b"".join([*after, *lines[done:]])


def _read(tree: Path, names: Sequence[str]) -> dict[str, bytes | None]:
    return {name: (tree / name).read_bytes() if (tree / name).exists() else None for name in names}
