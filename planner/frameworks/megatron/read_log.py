"""What Megatron-LM and its forks print: the arguments, the time of each iteration, and memory."""

import ast
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from planner.evidence.out_of_memory import MemoryErrors
from planner.evidence.records import Evidence
from planner.evidence.runs import after_warm_up, run_plan, with_measured
from planner.evidence.step_health import NOT_FINITE, Health, check_trained
from planner.frameworks.megatron.read_arguments import from_arguments
from planner.inputs.reading import Reading
from planner.plan import Plan
from simulator.errors import InputError

_NUMBER = r"(\d{1,12}(?:\.\d+)?)"
_ARGUMENT = re.compile(r"(?:^|\s)([A-Za-z_]\w*) \.+ (.*)")
_ITERATION = re.compile(r"iteration\s+(\d{1,12})/\s*\d+\s*\|")
_ELAPSED = re.compile(rf"elapsed time per iteration \((ms|s)\):\s*{_NUMBER}(?:/[\d.]+)?\s*\|")
_BATCH = re.compile(r"global batch size:\s*(\d{1,12})\s*\|")
_SKIPPED = re.compile(r"number of skipped iterations:\s*[1-9]")
_BAD_LOSS = re.compile(rf"loss: *{NOT_FINITE}|number of nan iterations:\s*[1-9]")
_BAD_GRADIENTS = re.compile(rf"grad norm: *{NOT_FINITE}")
_GRADIENTS = re.compile(r"grad norm: *[\d.]*[1-9]")  # without clipping, the norm is zero or absent
_MEMORY = re.compile(
    r"\[Rank (\d{1,7})\] \(after (\d{1,12}) iterations\) memory \(MB\) \| allocated: [\d.]+ \| "
    rf"max allocated: {_NUMBER} \| reserved: {_NUMBER} \| max reserved: {_NUMBER}"
)
_VOCABULARY = re.compile(r"padded vocab \(size: (\d{1,12})\) with \d+ dummy tokens \(new size: (\d{1,12})\)")
MAX_LITERAL = 2000  # characters; a longer value, such as a list of data sets, stays text


class _Interval(NamedTuple):
    time_s: float
    global_batch: int | None
    health: Health  # the worst of its iterations


@dataclass
class _LoggedRun:
    arguments: dict[str, Any] = field(default_factory=dict)
    intervals: dict[int, _Interval] = field(default_factory=dict)
    peaks_mib: dict[int, tuple[float, float]] = field(default_factory=dict)  # by rank: allocated and reserved
    memory_after: int = 0  # iterations
    memory_errors: MemoryErrors = field(default_factory=MemoryErrors)


class MegatronLog:
    def __init__(self, path: Path, context: Reading) -> None:
        self._path, self._context = path, context
        self._runs, self._in_arguments, self._skipped = [_LoggedRun()], False, 0

    @property
    def found(self) -> bool:
        return any(run.arguments or run.intervals or run.peaks_mib for run in self._runs)

    def feed(self, line: str) -> None:
        run = self._runs[-1]
        if "arguments -" in line and "- arguments -" in line:  # a restart appends a new run to the same file
            self._runs.append(_LoggedRun())
            self._in_arguments = True
        elif self._in_arguments and "end of arguments" in line:
            self._in_arguments = False
        elif self._in_arguments and " ." in line and (argument := _ARGUMENT.search(line)):
            run.arguments.setdefault(argument[1], _literal(argument[2].strip()))
        elif "padded vocab" in line and (sizes := _VOCABULARY.search(line)):
            run.arguments |= {"vocab_size": int(sizes[1]), "padded_vocab_size": int(sizes[2])}
        if "elapsed time per iteration" in line:
            self._in_arguments = False
            self._add_interval(run, line)
        if "memory (MB)" in line and "[Rank " in line:
            readings = _MEMORY.findall(line)
            self._skipped += len(readings) < line.count("[Rank ")
            for rank, after, allocated, reserved, most_reserved in readings:
                old = run.peaks_mib.get(int(rank), (0, 0))
                run.peaks_mib[int(rank)] = (
                    max(old[0], float(allocated)),
                    max(old[1], float(reserved), float(most_reserved)),
                )
                run.memory_after = max(run.memory_after, int(after))
        run.memory_errors.feed(line)

    def _add_interval(self, run: _LoggedRun, line: str) -> None:
        iteration, elapsed, batch = _ITERATION.search(line), _ELAPSED.search(line), _BATCH.search(line)
        if not iteration or not elapsed or not float(elapsed[2]):
            self._skipped += 1
            return
        time_s = float(elapsed[2]) / (1e3 if elapsed[1] == "ms" else 1)
        interval = _Interval(time_s, int(batch[1]) if batch else None, _health(line))
        run.intervals.setdefault(int(iteration[1]), interval)

    def add_to(self, evidence: Evidence) -> list[str]:
        """Returns why any run could not be used."""
        evidence.skipped_lines += self._skipped
        return evidence.add_runs(
            (run for run in self._runs if run.arguments or run.intervals or run.peaks_mib), self._plan
        )

    def _plan(self, run: _LoggedRun, notes: list[str]) -> Plan:
        intervals = list(run.intervals.values())
        # While the batch ramps up, only the latest size has a plan.
        batch = next((interval.global_batch for interval in reversed(intervals) if interval.global_batch), None)
        if run.arguments:
            # The dump lists every argument, so one without these predates Transformer Engine and its attention kernels.
            old = (
                {}
                if run.arguments.keys() & {"attention_backend", "transformer_impl"}
                else {"transformer_impl": "local"}
            )
            ramped = {"global_batch_size": batch, "rampup_batch_size": None} if batch else {}
            found = from_arguments(run.arguments | old | ramped, str)
        else:
            found = Reading({"job": {"global_batch": batch}})
        steady = dict(after_warm_up(list(run.intervals.items()), from_start=bool(run.arguments) or 1 in run.intervals))
        times_s = [
            one.time_s for one in steady.values() if one.health == "trained" and one.global_batch in (batch, None)
        ]
        run.memory_errors.check(has_timed_steps=bool(times_s))
        oom = run.memory_errors.ran_out
        if not oom:
            check_trained({iteration: one.health for iteration, one in steady.items()})
        if not (times_s or run.peaks_mib or oom):
            raise InputError("a run has no iteration after its warm-up, no memory line and no out-of-memory error")
        plan = run_plan(found, self._context)
        measured: dict[str, Any] = {"oom": oom, "step_time_s": median(times_s) if times_s else None}
        return with_measured(plan, measured if oom else measured | self._memory(run, plan, notes))

    def _memory(self, run: _LoggedRun, plan: Plan, notes: list[str]) -> dict[str, float]:
        strategy = plan.chosen
        seen = {rank // (strategy.gpus // strategy.pp) for rank in run.peaks_mib}
        if not seen:
            return {}
        if not seen >= set(range(strategy.pp)):
            notes.append(f"{self._path}: memory is left out, since not every pipeline rank's is in the log")
            return {}
        skipped = [step for step, one in run.intervals.items() if step <= run.memory_after and one.health == "skipped"]
        if skipped and len(skipped) == run.memory_after:
            notes.append(f"{self._path}: memory is left out, since it was read before the optimizer had its state")
            return {}
        if run.memory_after < 2:
            notes.append(f"{self._path}: memory was read after one iteration, and later peaks may be higher")
        allocated, reserved = (max(column) / 1024 for column in zip(*run.peaks_mib.values(), strict=True))
        return {"peak_allocated_gib": allocated, "peak_reserved_gib": reserved}


def _health(line: str) -> Health:
    """Megatron-LM prints only a loss that is at least zero, so a NaN leaves the line without one. Forks differ."""
    if _BAD_LOSS.search(line):
        return "not finite"
    if _SKIPPED.search(line):
        return "skipped"
    lacks_loss = "loss scale:" in line and "loss:" not in line
    if _BAD_GRADIENTS.search(line) or (lacks_loss and not _GRADIENTS.search(line)):
        return "not finite"
    return "trained"


def _literal(text: str) -> Any:
    """A value as Python printed it. Strings were printed without their quotes."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about text that looks like mistyped code
            value = ast.literal_eval(text) if len(text) <= MAX_LITERAL else text
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return value if isinstance(value, int | float | list | None) else text
