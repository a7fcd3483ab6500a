"""Runs a job under watch. Whatever goes wrong in the watching, the job and its status stand."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainmend.base import foreground
from trainmend.diagnose import verdict as verdict_text
from trainmend.diagnose.diagnosis import Diagnosis
from trainmend.watch import (
    advice,
    coredump,
    folder,
    gpu_evidence,
    judging,
    oom,
    procfs,
    ranks,
    report,
)
from trainmend.watch.agent import _trainmend_agent as agent
from trainmend.watch.hangs import HangWatch
from trainmend.watch.judging import Evidence, Verdict
from trainmend.watch.leftovers import Leftovers
from trainmend.watch.nvml import Gpus
from trainmend.watch.progress import Progress
from trainmend.watch.records import Process
from trainmend.watch.secrets import Secrets
from trainmend.watch.streams import Output
from trainmend.watch.tracker import Tracker

HUNG_STATUS = 124
_SETTLING_SECONDS, _HUNG_GRACE_SECONDS, _GRACE_SECONDS = 2, 10, 30


@dataclass(frozen=True)
class Options:
    command: list[str]
    report: Path | None
    hang_after: float | None
    kill_hung: bool
    kernel: bool


def run(options: Options) -> int:
    """The job's status, which is negative for a signal."""
    with _scratch_folder() as scratch:
        output = Output()
        environment = _environment(scratch, options) if scratch else os.environ
        kills = oom.OomKills(oom.find_counter(procfs.read("self", "cgroup")))
        with foreground.started(options.command, environment, *output.job_ends) as job:
            output.start()
            return _Session(options, job, output, kills, scratch or Path(os.devnull)).run()


class _Session:
    def __init__(
        self,
        options: Options,
        job: foreground.Job,
        output: Output,
        kills: oom.OomKills,
        scratch: Path,
    ) -> None:
        self._options, self._job, self._output = options, job, output
        self._kills, self._scratch = kills, scratch
        self._started_at = time.time()
        self._folder = options.report or folder.DEFAULT
        self._secrets = Secrets()
        self._tracker = Tracker(scratch, kills, self._secrets)
        self._gpus = Gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._hangs: HangWatch | None = None
        self._killed = False
        self._ended, self._judged = threading.Event(), threading.Event()
        self._telling = threading.Lock()

    def run(self) -> int:
        with _or_say("watch the job"):
            self._start_watching()
        status = self._job.wait(self._output.resize)
        self._ended.set()
        with self._telling:
            with _or_say("give a verdict"):
                self._conclude(status)
            self._judged.set()
            self._output.finish()
        return HUNG_STATUS if self._killed else status

    def _start_watching(self) -> None:
        seconds = self._options.hang_after
        _in_background("follow the job's processes", lambda: self._tracker.watch(self._judged))
        _in_background(
            "watch the GPUs", lambda: self._gpus.watch(self._judged, sample_load=bool(seconds))
        )
        if seconds:
            progress = Progress(self._family, lambda: self._output.size, self._gpus)
            hangs = HangWatch(seconds, progress, self._tracker, wake=self._options.kill_hung)
            self._hangs = hangs
            arguments = self._ended, self._telling, self._on_hang_change
            _in_background("watch for hangs", lambda: hangs.watch(*arguments))

    def _family(self) -> dict[int, procfs.Stat]:
        return procfs.family(self._job.pid, self._job.mark)

    def _on_hang_change(self) -> None:
        hang = self._hangs and self._hangs.verdict
        if not hang:
            _say("trainmend: the job is making progress again")
        with _or_say("give a verdict"):
            self._tell(None, failed=bool(hang))
        if hang and self._options.kill_hung:
            self._killed = True
            leftovers = Leftovers(self._family, self._tracker.processes())
            leftovers.include(self._job.pid)
            leftovers.end(_HUNG_GRACE_SECONDS)
        elif hang:
            _say("trainmend: the job is left running; --kill-hung would end it")

    def _conclude(self, status: int) -> None:
        if self._killed:
            self._output.finish()  # a launcher answers the kill with a page of its own errors
            _say("trainmend: --kill-hung ended the job; the verdict above says where it hung")
            return
        leftovers = Leftovers(self._family, self._tracker.processes())
        if status:
            leftovers.await_end(_SETTLING_SECONDS)
        self._output.finish()
        # A report of an earlier failure must not pass for this run's.
        if status or self._options.report or (self._folder / "report.json").exists():
            self._tell(status, failed=bool(status))
        if status:
            leftovers.end(_GRACE_SECONDS, already_told=self._job.group_was_terminated)

    def _tell(self, status: int | None, *, failed: bool) -> None:
        processes = self._processes(status)
        evidence = Evidence(processes, self._output.tail(), self._kills, status, self._job.signals)
        verdict = self._judge(evidence) if failed else None
        self._secrets.learn_environment(os.environ)
        self._secrets.learn_command(self._options.command)
        whole = report.build(self._options.command, self._started_at, evidence, verdict, self._gpus)
        fit = report.shortened(self._secrets.removed(whole))
        if verdict:
            lines = verdict_text.lines(Diagnosis.from_json(fit["diagnosis"]))
            _say("\n".join(["", f"trainmend: {lines[0]}", *lines[1:]]))
        with _or_say("write the report"):
            folder.write(self._folder, fit)
            if verdict:
                _say(*verdict_text.rows("Report", [str(self._folder / "report.md")]))

    def _processes(self, status: int | None) -> list[Process]:
        processes = self._tracker.processes()
        for process in processes:
            process.refresh()
        for process in [each for each in processes if each.pid == self._job.pid][-1:]:
            process.status = status
        ranks.complete(processes)
        return processes

    def _judge(self, evidence: Evidence) -> Verdict:
        verdict = judging.judge(evidence, self._hangs.verdict if self._hangs else None)
        rank_of = {coredump.path_of(self._scratch, p.pid): p.rank for p in evidence.processes}
        dumps = self._scratch.glob(coredump.path_of(self._scratch, "*").name)
        if dump := min(dumps, key=lambda path: path.stat().st_mtime, default=None):
            kernel = coredump.faulting_kernel(dump, evidence.output)
            with _or_say("keep the core dump"):
                self._folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(dump, self._folder)
            kept = self._folder / dump.name
            verdict = gpu_evidence.with_kernel(verdict, kernel, kept, rank_of.get(dump))
        verdict = gpu_evidence.with_xids(verdict, list(self._gpus.xids))
        diagnosis = advice.without_steps_taken(
            verdict.diagnosis,
            saw_python=bool(evidence.processes),
            kernel=self._options.kernel,
            hangs=bool(self._options.hang_after),
        )
        return replace(verdict, diagnosis=diagnosis)


def _environment(scratch: Path, options: Options) -> dict[str, str]:
    path = [str(Path(agent.__file__).parent), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        **(coredump.settings(scratch) if options.kernel else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        agent.FOLDER_VARIABLE: str(scratch),
    }


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path | None]:
    """On the node's own disk, where the report's may be slow, shared or full."""
    with contextlib.ExitStack() as stack:
        scratch = None
        with _or_say("look inside the job"):
            temporary = tempfile.TemporaryDirectory(prefix="trainmend-", ignore_cleanup_errors=True)
            scratch = Path(stack.enter_context(temporary))
        yield scratch


@contextlib.contextmanager
def _or_say(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _say(f"trainmend: could not {task}: {error if isinstance(error, OSError) else repr(error)}")


def _in_background(task: str, work: Callable[[], None]) -> None:
    threading.Thread(target=_or_say(task)(work), daemon=True).start()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        if sys.stderr:  # past its buffer, whose failure at exit would change the status
            os.write(2, f"{text}\n".encode(errors="replace"))
