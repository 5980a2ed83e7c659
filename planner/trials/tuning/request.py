"""What `tune` is asked, and what it answers."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from planner.plan import Calibration, Plan
from simulator.errors import InputError

LAUNCHERS = ("auto", "local", "slurm", "none")
SECONDS_AN_HOUR = 3600
PLAN_FILE = "plan.yaml"
CALIBRATION_FILE = "calibration.yaml"
# `interrupted` is the only one that does not use up a trial: it was `tune` itself that was stopped.
Ending = Literal["finished", "out of memory", "crashed", "hung", "timed out", "pre-empted", "interrupted"]
Stop = Literal["trial limit", "budget", "nothing to gain", "no plan left", "waiting", "dry run", "common fault"]


@dataclass(frozen=True)
class TuneOptions:
    folder: Path
    trials: int = 4
    command: tuple[str, ...] = ()  # runs a trial, in place of the user's script or an exported one
    launcher: str = "auto"
    at_once: int | None = None
    sbatch: tuple[str, ...] = ()  # further options of sbatch
    steps: int = 12
    timeout_s: float = 1800  # of one trial, from its start
    hang_after_s: float = 600  # without any output
    budget_gpu_hours: float | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        limits = {
            "--trials": (self.trials, 1, 1000),
            "--at-once": (self.at_once, 1, 100),
            "--trial-steps": (self.steps, 3, 10**6),  # the first two are warm-up
            "--timeout": (self.timeout_s, 0.1, 10**7),
            "--hang-after": (self.hang_after_s, 0.1, 10**7),
            "--budget": (self.budget_gpu_hours, 1e-9, 10**9),
        }
        for flag, (value, least, most) in limits.items():
            if value is not None and not least <= value <= most:
                raise InputError(f"{flag} should be between {least:g} and {most:g}, not {value}")
        if self.launcher not in LAUNCHERS:
            raise InputError(f"unknown launcher {self.launcher!r}; expected one of {', '.join(LAUNCHERS)}")
        if self.sbatch and self.launcher != "slurm":
            raise InputError("--sbatch goes with --launcher slurm")

    def limits(self) -> dict[str, float]:
        """Those at which a trial is stopped, by their flags."""
        budget = self.budget_gpu_hours or math.inf
        return {"--hang-after": self.hang_after_s, "--timeout": self.timeout_s, "--budget": budget}


class TrialOutcome(NamedTuple):
    ending: Ending
    measured: dict[str, Any] | None = None  # if it finished, or ran out of memory
    reason: str = ""  # otherwise
    elapsed_s: float = 0
    limit: tuple[str, float] | None = None  # the flag that `tune` stopped it for, and its value then


class Trial(NamedTuple):
    number: int  # from 1, as in its folder's name
    plan: Plan  # with what was predicted before it ran
    outcome: TrialOutcome | None = None  # None while it waits or runs

    @property
    def step_s(self) -> float | None:
        if self.outcome and self.outcome.measured and self.outcome.ending == "finished":
            return float(self.outcome.measured["step_time_s"])
        return None

    @property
    def gpu_hours(self) -> float:
        return self.plan.cluster.gpus * self.outcome.elapsed_s / SECONDS_AN_HOUR if self.outcome else 0

    def measured_plan(self) -> Plan:
        """A trial that measured nothing says so under `measured`, with keys that `calibrate` takes for none."""
        if self.outcome is None:
            return self.plan
        failure = {"failure": self.outcome.ending, "reason": self.outcome.reason}
        return self.plan.replace(measured=self.outcome.measured or failure)


@dataclass(frozen=True)
class TuneResult:
    plan: Plan | None  # the fastest that was measured, with the calibration
    calibration: Calibration | None
    trials: tuple[Trial, ...]  # those that have ended
    stopped: Stop
    folder: Path
    apply_arguments: tuple[str, ...] = ()  # the user's own script, and the flags that it is read with
    waiting: tuple[Trial, ...] = ()  # to be run by hand or, in a dry run, those that would be tried
    preview: str = ""  # in a dry run, how the first would be started
    notes: tuple[str, ...] = ()

    @property
    def gpu_hours(self) -> float:
        return sum(trial.gpu_hours for trial in self.trials)

    def to_dict(self) -> dict[str, Any]:
        return {
            "plan": self.plan and self.plan.to_dict(),
            "trials": [trial.measured_plan().to_dict() for trial in self.trials],
            "calibration": self.calibration and self.calibration.to_dict(),
            "stopped": self.stopped,
            "gpu_hours": self.gpu_hours,
            "waiting": [{"number": trial.number, "plan": trial.plan.to_dict()} for trial in self.waiting],
            "notes": list(self.notes),
        }


def seconds_a_token(plan: Plan, step_s: float) -> float:
    """What plans are compared by, since candidates may differ in their batch."""
    return step_s / (plan.job.global_batch * plan.job.seq_len)
