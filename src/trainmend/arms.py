"""An arm: original or patched packages laid over a shared torch, run in a fresh process."""

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trainmend import processes, runtime, trees
from trainmend.cases import Case, Job
from trainmend.errors import SetupError
from trainmend.interpreters import Interpreter
from trainmend.registry import Registry

_NOT_INHERITED = {"PYTHONDONTWRITEBYTECODE", "PYTHONOPTIMIZE", "PYTHONSAFEPATH", "PYTHONWARNINGS"}


@dataclass(frozen=True)
class Arm:
    name: str
    python: Interpreter
    overlay: dict[str, Path]
    """For each module under test, the tree that it must come from."""
    assets: dict[str, Path]
    bench: Path

    @contextmanager
    def start(
        self,
        job: Job,
        device: str,
        log: Path,
        *,
        channel: int | None = None,
        threads: int = 0,
        forked_logs: Sequence[Path] = (),
    ) -> Iterator[processes.Child]:
        """Runs the job in a scratch folder. Its side of this contract is `bench/harness.py`."""
        contract = {
            "arm": self.name,
            "device": device,
            "overlay": {module: str(tree) for module, tree in self.overlay.items()},
            "assets": {name: str(tree) for name, tree in self.assets.items()},
            "channel": channel,
            "forked_logs": [str(path) for path in forked_logs],
        }
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, [*self.overlay.values(), self.bench])),
            "PYTHONUNBUFFERED": "1",
            "TRAINMEND_ARM": json.dumps(contract),
        }
        if threads:
            settings["OMP_NUM_THREADS"] = str(threads)
        if device == "cpu":
            settings["CUDA_VISIBLE_DEVICES"] = ""
        env = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        command = [self.python.executable, str(job.script), *job.args]

        log.parent.mkdir(parents=True, exist_ok=True)
        assignments = [f"{key}={value}" for key, value in settings.items()]
        log.write_text(f"$ {shlex.join(['env', *assignments, *command])}\n")
        with (
            log.open("ab") as output,
            tempfile.TemporaryDirectory(prefix="trainmend-") as scratch,
            processes.started(
                command,
                stdout=output,
                stderr=output,
                env=env | settings,
                cwd=Path(scratch),
                pass_fds=() if channel is None else (channel,),
            ) as child,
        ):
            yield child

    def wrong_import(self, output: str) -> str:
        """Names a module that the run did not report importing from its tree, if there is one."""
        for module, tree in self.overlay.items():
            if f"imported {module} from {tree}{os.sep}" not in output:
                return f"did not confirm that it imported the {self.name} {module}"
        return ""


def read_output(log: Path) -> str:
    """What an arm printed, without the command that heads its log."""
    return log.read_text(errors="replace").partition("\n")[2]


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2][:200] or "no output"


def prepare(case: Case, base: Interpreter, registry: Registry) -> tuple[Arm, list[Arm]]:
    """The original arm, and the patched ones."""
    for program in case.programs:
        if not shutil.which(program):
            raise SetupError(f"{case.name} needs the program `{program}`, which is not on PATH")

    executable = Path(base.executable)
    originals, patched = {}, {}
    for package in case.packages:
        if package.installed:
            site = base.site_of(package.module)
            originals[package.module] = trees.mirrored(package, site, patch=False)
            patched[package.module] = trees.mirrored(package, site, patch=True)
        else:
            wheel = registry.fetch(package.release, executable)
            originals[package.module] = trees.unpacked(wheel)
            patched[package.module] = trees.patched(package, wheel)
    assets = {
        name: trees.unpacked(registry.fetch(release, executable))
        for name, release in case.assets.items()
    }
    python = runtime.for_case(base, case.name, case.requirements, registry)

    if case.scripts:
        originals["fixed_scripts"] = trees.copied(case.scripts[0].parent)

    original = Arm("original", python, originals, assets, case.folder.parent)
    if not (case.each_alone and patched):
        return original, [replace(original, name="patched", overlay=originals | patched)]
    return original, [
        replace(original, name=f"patched-{module}", overlay=originals | {module: tree})
        for module, tree in patched.items()
    ]
