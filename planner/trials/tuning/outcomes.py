"""Watches a trial, and tells from what it left how it ended."""

import re
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from planner.evidence import streams
from planner.evidence.fitting.plausibility import impossible_time
from planner.evidence.out_of_memory import HOST_RAN_OUT, MemoryErrors
from planner.evidence.records import WARM_UP_STEPS, SpoiltRunError
from planner.evidence.sources import read_evidence
from planner.files import read_data
from planner.inputs.reading import Reading
from planner.plan import Measured, Plan
from planner.scenarios import scenario_of
from planner.trials.tuning.folder import TrialFolder
from planner.trials.tuning.request import TrialOutcome, TuneOptions
from simulator.errors import InputError
from simulator.layers.hook import Hook

Cause = Literal["enough steps", "silence", "time limit"]  # for which `tune` stops a trial
LINGER_S = 5  # that a trial gets to end by itself once it has done its steps
OUT_OF_MEMORY_SILENCE_S = 30  # the other ranks wait for the one that failed, often for many minutes
SIGNALLED = 128  # a shell adds this to the number of the signal that ended a command
LONGEST_REASON = 160
_ENDED_WITH = "it ended with status {}"  # the reason of a crash of which its logs say nothing
# A step of Megatron, of torchtitan, or of the transformers Trainer.
_STEP = re.compile(
    r"iteration\s+(?P<iteration>\d{1,12})/\s*\d+\s*\||step:\s*(?P<step>\d[\d,]{0,14})\s+loss:|\{'loss': "
)
_PREEMPTED = re.compile(r"DUE TO (?:PREEMPTION|NODE FAILURE|JOB REQUEUE)")
_TIME_LIMIT = re.compile(r"DUE TO TIME LIMIT")
_HUNG = re.compile(r"Watchdog caught collective operation timeout|NCCL watchdog got stuck")
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception)\b: .*")
_ERROR = re.compile(rf"{_EXCEPTION.pattern}|\berror: .*|.*command not found")
# What a log may say of its own run, which must be the trial's.
_CHECKED = {
    "strategy": ("tp", "pp", "cp", "ep", "micro_batch"),
    "job": ("global_batch", "seq_len"),
    "cluster": ("gpus",),
}


class _Steps:
    """The training steps that logs show. Several ranks may print each, and a log may show only every tenth."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._unnumbered = 0

    def __bool__(self) -> bool:
        return bool(self._numbers or self._unnumbered)

    def read(self, text: str) -> None:
        for step in _STEP.finditer(text):
            if number := step["iteration"] or step["step"]:
                self._numbers.add(int(number.replace(",", "")))
            else:
                self._unnumbered += 1

    def are_all_warm_up(self) -> bool:
        return bool(self._numbers) and max(self._numbers) <= WARM_UP_STEPS

    def reach(self, steps: int) -> bool:
        if len(self._numbers) > WARM_UP_STEPS and max(self._numbers) - min(self._numbers) + 1 >= steps:
            return True
        return self._unnumbered >= steps


class Watch:
    """Follows the logs of a running trial. It goes by this machine's clock alone, as a file server's may differ."""

    def __init__(self, folder: TrialFolder, options: TuneOptions, limit_s: float) -> None:
        self.folder = folder
        self.limit_s = limit_s
        self._options = options
        self._read_bytes: dict[Path, int] = {}
        self._steps = _Steps()
        self._memory_errors = MemoryErrors()
        self._started_at: float | None = None
        self._heard_at = 0.0
        self._done_at: float | None = None

    def elapsed_s(self) -> float:
        return 0 if self._started_at is None else time.monotonic() - self._started_at

    def cause_to_stop(self) -> Cause | None:
        now = time.monotonic()
        if self._started_at is None:
            if self.folder.started_at() is None:  # still in the queue
                return None
            self._started_at = now
            self._heard_at = now
        if self._read_on():
            self._heard_at = now
        if self._done_at is None and self._steps.reach(self._options.steps):
            self._done_at = now
        patience_s = self._options.hang_after_s
        if self._memory_errors.ran_out or self._memory_errors.device_in_use:
            patience_s = min(patience_s, OUT_OF_MEMORY_SILENCE_S)
        if self._done_at is not None and now - self._done_at > LINGER_S:
            return "enough steps"
        if now - self._heard_at > patience_s:
            return "silence"
        return "time limit" if self.elapsed_s() > self.limit_s else None

    def limit_behind(self, cause: Cause | None) -> tuple[str, float] | None:
        """The flag whose value stopped the trial, and that value."""
        if cause == "silence":
            flag = "--hang-after"
        elif cause == "time limit":
            flag = "--budget" if self.limit_s < self._options.timeout_s else "--timeout"
        else:
            return None
        return flag, self._options.limits()[flag]

    def _read_on(self) -> bool:
        """Whether there was anything new. A line that is cut between two reads is missed, which only delays a stop."""
        has_news = False
        for path in self.folder.logs():
            with path.open("rb") as file:
                file.seek(self._read_bytes.get(path, 0))
                text = file.read().decode(errors="replace")
                self._read_bytes[path] = file.tell()
            self._steps.read(streams.without_colours(text))
            for line in text.splitlines():
                self._memory_errors.feed(line)
            has_news |= bool(text)
        return has_news


def judge(
    folder: TrialFolder, plan: Plan, hook: Hook | None, steps: int, ending: str = "", cause: Cause | None = None
) -> TrialOutcome:
    """`ending` is the launcher's word for it. `cause` is why `tune` stopped it, if it did."""
    started_at = folder.started_at()
    elapsed_s = max(0.0, folder.last_written_at() - started_at) if started_at else 0
    try:
        outcome = _from_result(folder.result) or _from_logs(folder, plan, steps, ending, cause)
        if outcome.measured and outcome.ending == "finished":
            _check_possible(outcome.measured["step_time_s"], plan, hook)
    except InputError as error:
        outcome = TrialOutcome("crashed", reason=str(error).replace(f"{folder.path}/", ""))
    return outcome._replace(elapsed_s=elapsed_s)


def judge_by_hand(folder: TrialFolder, plan: Plan, hook: Hook | None, options: TuneOptions) -> TrialOutcome | None:
    """Of a trial that the user runs, of which only the files tell. None if they do not show its end."""
    if not folder.has_output():
        return None
    steps = folder.steps() or options.steps
    if folder.is_running():
        is_silent = time.time() - folder.last_written_at() > options.hang_after_s
        return judge(folder, plan, hook, steps, cause="silence") if is_silent else None
    if folder.exit_status() is not None:
        return judge(folder, plan, hook, steps)
    # It ran elsewhere, and its log was copied here, perhaps too early. Short of its steps, only a failure ends it.
    outcome = judge(folder, plan, hook, steps, "FAILED")
    return None if outcome.reason == _ENDED_WITH.format(None) else outcome


def errors_before_any_step(folder: TrialFolder) -> frozenset[str]:
    """What a crashed trial's logs complain of, without what differs between any two trials. Nothing if it did a step.

    The first error alone would not tell two crashes apart, since it may be a harmless one about an optional package.
    """
    steps_seen = _Steps()
    exceptions = set()
    other_error = ""
    for path in folder.logs():
        for line in streams.lines(path, []):
            steps_seen.read(line)
            text = line.replace(str(folder.path), "").strip()
            if exception := _EXCEPTION.search(text):
                exceptions.add(exception[0])
            elif not other_error and (_ERROR.search(text) or "No such file or directory" in text):
                other_error = text
    return frozenset() if steps_seen else frozenset(exceptions or filter(None, [other_error]))


def _check_possible(step_s: float, plan: Plan, hook: Hook | None) -> None:
    if why := impossible_time(step_s, scenario_of(plan, hook)):
        raise InputError(f"its time is impossible: {why}")


def _from_result(path: Path) -> TrialOutcome | None:
    if not path.is_file() or not path.stat().st_size:
        return None
    given = read_data(path)
    if isinstance(given, Mapping):
        given = given.get("measured", given)
    if not isinstance(given, Mapping):
        raise InputError(f"{path}: expected a `measured` object")
    known = {key: value for key, value in given.items() if key in Measured.model_fields}
    return _from_measured(Measured.parse(known, "the result"))


def _from_measured(measured: Measured) -> TrialOutcome:
    if measured.oom:
        return TrialOutcome("out of memory", measured.to_dict())
    if measured.step_time_s is None:
        raise InputError("it reported neither step_time_s nor oom")
    return TrialOutcome("finished", measured.to_dict())


def _from_logs(folder: TrialFolder, plan: Plan, steps: int, ending: str, cause: Cause | None) -> TrialOutcome:
    steps_seen = _Steps()
    signs: dict[re.Pattern[str], str] = {}  # the first line of each kind
    memory_errors = MemoryErrors()
    for path in folder.logs():
        for line in streams.lines(path, []):
            steps_seen.read(line)
            memory_errors.feed(line)
            for pattern in (_PREEMPTED, _TIME_LIMIT, _HUNG, _ERROR):
                if pattern not in signs and (found := pattern.search(line)):
                    signs[pattern] = found[0].strip()[:LONGEST_REASON]
    if memory_errors.ran_out:
        return TrialOutcome("out of memory", Measured(oom=True).to_dict())
    if memory_errors.device_in_use:  # which says as little of the plan as a pre-emption does
        return TrialOutcome("pre-empted", reason=memory_errors.device_in_use)
    failure = _failure(folder.exit_status(), ending, cause, signs)
    if (failure or not steps_seen) and memory_errors.host_ran_out:  # the other ranks then hang, or are killed
        failure = TrialOutcome("crashed", reason=HOST_RAN_OUT)
    if failure and not steps_seen.reach(steps):  # after its steps, it may end as it likes
        return failure
    if not steps_seen:
        reason = signs.get(_ERROR, "it wrote no $PLANNER_RESULT, and its output shows no training step")
        return TrialOutcome("crashed", reason=reason)
    if steps_seen.are_all_warm_up():
        return TrialOutcome("crashed", reason=f"it ended within its {WARM_UP_STEPS} steps of warm-up")
    return _from_measured(_read_logs(folder, plan))


def _failure(
    status: int | None, ending: str, cause: Cause | None, signs: Mapping[re.Pattern[str], str]
) -> TrialOutcome | None:
    if cause == "silence":
        return TrialOutcome("hung", reason="its output stopped; if it only needs longer, raise --hang-after")
    if _HUNG in signs:
        return TrialOutcome("hung", reason=signs[_HUNG])
    if cause == "time limit" or ending in ("TIMEOUT", "DEADLINE") or _TIME_LIMIT in signs:
        return TrialOutcome("timed out", reason="it reached --timeout, or the end of --budget")
    if ending == "OUT_OF_MEMORY":
        return TrialOutcome("crashed", reason=HOST_RAN_OUT)
    was_asked_to_stop = status == SIGNALLED + signal.SIGTERM or _PREEMPTED in signs
    if was_asked_to_stop or ending in ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "CANCELLED"):
        return TrialOutcome("pre-empted", reason="it was stopped from outside")
    if status == SIGNALLED + signal.SIGKILL:
        return TrialOutcome("crashed", reason="it was killed, which a host that runs out of memory does")
    if status or ending == "FAILED":
        return TrialOutcome("crashed", reason=signs.get(_ERROR, _ENDED_WITH.format(status)))
    return None


def _read_logs(folder: TrialFolder, plan: Plan) -> Measured:
    context = Reading(plan.replace(predicted=None, calibration=None, notes=(), objections=()).to_dict())
    errors = []
    for path in folder.logs():
        try:
            runs = read_evidence(path, context).runs
        except SpoiltRunError as error:
            raise InputError(str(error).removeprefix(f"{path}: ")) from None
        except InputError as error:
            errors.append(error)
            continue
        if runs:
            _check_same_plan(runs[-1], plan)
            return Measured.parse(runs[-1].measured)
    raise errors[0] if errors else InputError("its output shows no training step")


def _check_same_plan(logged: Plan, plan: Plan) -> None:
    for section, keys in _CHECKED.items():
        for key in keys:
            found = getattr(getattr(logged, section), key)
            wanted = getattr(getattr(plan, section), key)
            if found != wanted:
                raise InputError(f"its log is of another plan, with {key} {found} in place of {wanted}")
