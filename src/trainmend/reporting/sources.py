"""The results to report: a folder of recorded ones, or the log folder of a run."""

from pathlib import Path

from trainmend import results
from trainmend.errors import SetupError
from trainmend.project import Project
from trainmend.results import Recorded


def load(project: Project, folder: Path) -> list[Recorded]:
    if (run := folder / "results.json").is_file():
        found = results.load_run(run)
    else:
        found = [results.load(path) for path in sorted(folder.glob("*.json"))]
    if not found:
        raise SetupError(f"{folder} holds no results; `trainmend verify` makes them")
    hashes = {case.name: case.patch_hashes for case in project.cases()}
    return [Recorded(each, stale=each.patches != hashes.get(each.case)) for each in found]
