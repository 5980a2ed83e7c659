"""Who runs a trial's script: this machine, Slurm, or the user."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from planner.trials.tuning import guard
from planner.trials.tuning.folder import TrialFolder
from planner.trials.tuning.request import TuneOptions
from simulator.errors import InputError

USUAL_AT_ONCE = 2  # where trials wait in a queue; more would choose blindly, and fewer would wait longer
MOST_QUEUE_INTERVAL_S = 15  # Slurm's controller is asked more and more rarely, up to this
SLURM_GRACE_S = 60  # on Slurm's own time limit, which only backs up ours
# Slurm's states of a job that has not ended. Any other word is how it ended.
ACTIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "RESIZING", "SIGNALING", "STAGE_OUT")


class Launcher:
    """Starts nothing: the user runs the scripts, and `tune` reads their logs when it is run again."""

    name = "none"
    usual_at_once = USUAL_AT_ONCE

    def __init__(self, mark: str | None = None) -> None:
        self.mark = mark or f"planner-tune-{uuid.uuid4().hex[:12]}"  # on all that one call of `tune` starts

    def start_line(self, folder: TrialFolder, limit_s: float) -> list[str]:
        return ["bash", str(folder.script)]

    def start(self, folder: TrialFolder, limit_s: float) -> None:
        return

    def ending(self, folder: TrialFolder) -> str | None:
        """None while the trial waits or runs. Then, in Slurm's words, how it ended, as far as that is known."""
        return None

    def stop(self, folder: TrialFolder) -> None:
        """Ends whatever is left of the trial."""

    def stop_all(self) -> None:
        """Ends all that bears the mark."""

    @contextmanager
    def guarded(self, lock: int) -> Iterator[None]:
        """Nothing outlives this block. The guard shares the folder's lock, so a new tuning waits for its work."""
        if self.name == "none":
            yield
            return
        command = [sys.executable, "-I", "-S", guard.__file__, self.name, self.mark]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=[lock], start_new_session=True
        ) as guarding:
            try:
                yield
            finally:
                guarding.communicate()


class LocalLauncher(Launcher):
    name = "local"
    usual_at_once = 1

    def __init__(self, mark: str | None = None) -> None:
        super().__init__(mark)
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}

    def start(self, folder: TrialFolder, limit_s: float) -> None:
        quiet = subprocess.DEVNULL  # the script writes its own log
        self._processes[folder.path] = subprocess.Popen(
            self.start_line(folder, limit_s),
            env=os.environ | {guard.MARK_VARIABLE: self._mark_of(folder)},
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )

    def ending(self, folder: TrialFolder) -> str | None:
        status = self._processes[folder.path].poll()
        if status is None:
            return None
        return "PREEMPTED" if status == -signal.SIGTERM else "COMPLETED"

    def stop(self, folder: TrialFolder) -> None:
        guard.end_processes(self._mark_of(folder))
        process = self._processes.pop(folder.path)
        with suppress(ProcessLookupError, PermissionError):  # for those that dropped their environment
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def stop_all(self) -> None:
        guard.end_processes(self.mark)

    def _mark_of(self, folder: TrialFolder) -> str:
        return f"{self.mark}/{folder.path.name}/"


class SlurmLauncher(Launcher):
    name = "slurm"

    def __init__(self, mark: str | None = None, options: Sequence[str] = ()) -> None:
        super().__init__(mark)
        self._options = options
        self._jobs: dict[Path, str] = {}
        self._states: dict[str, str] = {}  # by job
        self._interval_s = 0.0
        self._asked_at = -math.inf

    def start_line(self, folder: TrialFolder, limit_s: float) -> list[str]:
        minutes = math.ceil((limit_s + SLURM_GRACE_S) / 60)
        log = str(folder.launcher_log).replace("%", "%%")
        fixed = [f"--job-name={self.mark}", f"--output={log}", f"--error={log}", "--no-requeue", "--parsable"]
        return ["sbatch", f"--time={minutes}", *self._options, *fixed, str(folder.script)]

    def start(self, folder: TrialFolder, limit_s: float) -> None:
        done = subprocess.run(self.start_line(folder, limit_s), capture_output=True, text=True, check=False)
        if done.returncode or not done.stdout.strip():
            raise InputError(f"sbatch refused a trial: {done.stderr.strip()}; add what it wants with --sbatch")
        job = done.stdout.split()[-1].partition(";")[0]  # a cluster's name may follow
        self._jobs[folder.path] = job
        self._states[job] = "PENDING"
        self._interval_s = 0

    def ending(self, folder: TrialFolder) -> str | None:
        if time.monotonic() - self._asked_at >= self._interval_s:
            self._ask_queue()
        state = self._states.get(self._jobs[folder.path], "COMPLETED")  # Slurm forgets a job minutes after its end
        return None if state in ACTIVE_STATES else state

    def stop(self, folder: TrialFolder) -> None:
        if self.ending(folder) is None:
            subprocess.run(["scancel", self._jobs[folder.path]], capture_output=True, check=False)

    def stop_all(self) -> None:
        if shutil.which("scancel"):
            guard.end_jobs(self.mark)

    def _ask_queue(self) -> None:
        self._asked_at = time.monotonic()
        self._interval_s = min(MOST_QUEUE_INTERVAL_S, self._interval_s + 1)
        command = ["squeue", "--noheader", "--states=all", f"--name={self.mark}", "--format=%i %T"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode == 0:  # a busy controller fails to answer now and then
            self._states = {words[0]: words[-1] for line in done.stdout.splitlines() if (words := line.split())}


LAUNCHERS: dict[str, type[Launcher]] = {kind.name: kind for kind in (Launcher, LocalLauncher, SlurmLauncher)}


def in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def launcher_for(options: TuneOptions, gpus: int) -> Launcher:
    """Jobs are submitted only on request. By default trials run here if they can, and are left to the user if not."""
    if options.launcher == "slurm":
        if not options.dry_run and not shutil.which("sbatch"):
            raise InputError("--launcher slurm needs sbatch, which is not on the PATH")
        return SlurmLauncher(options=options.sbatch)
    is_dispatched = bool(options.command) or in_allocation()  # the command, or srun, finds the devices
    can_run_here = is_dispatched or len(list(Path("/dev").glob("nvidia[0-9]*"))) >= gpus
    if options.launcher == "none" or (options.launcher == "auto" and not can_run_here):
        return Launcher()
    if (options.at_once or 1) > 1 and not is_dispatched:
        raise InputError("trials that run here at once would share the GPUs; leave out --at-once")
    return LocalLauncher()
