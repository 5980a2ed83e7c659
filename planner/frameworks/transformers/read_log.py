"""What the transformers Trainer prints: a progress bar, and a line of metrics now and then, but never its plan."""

import re
from itertools import pairwise
from pathlib import Path
from statistics import median

from planner.evidence.out_of_memory import MemoryErrors
from planner.evidence.records import WARM_UP_STEPS, Evidence
from planner.evidence.runs import after_warm_up, measured_plan
from planner.evidence.step_health import NOT_FINITE, Health, check_trained
from planner.inputs.reading import Reading
from planner.plan import Plan
from simulator.errors import InputError

_BAR = re.compile(
    r"\| *(?P<step>\d{1,9})/(?P<total>\d{1,9}) \[[\d:]+<[\d:?]+, *(?P<rate>\d{1,9}\.\d+)(?P<unit>s/it|it/s)"
)
_METRICS = re.compile(r"\{'(?:loss|train_runtime)': ")
_MEAN_RATE = re.compile(r"'train_steps_per_second': '?(\d{1,9}(?:\.\d+)?(?:e-\d\d?)?)")
_BAD_LOSS = re.compile(rf"\{{'loss': '?{NOT_FINITE}")
_ZERO_LOSS = re.compile(r"\{'loss': '?-?0(?:\.0+)?'?[,}]")
_BAD_GRADIENTS = re.compile(rf"'grad_norm': '?{NOT_FINITE}")
# tqdm shows an exponential moving average, in which the newest update has this weight.
SMOOTHING = 0.3
SHORTEST_SHOWN_STEP_S = 0.15  # tqdm updates at most every 0.1 s, so it averages over shorter steps


class TrainerLog:
    def __init__(self, path: Path, context: Reading) -> None:
        self._path = path
        self._context = context
        self._bars: dict[int, dict[int, float]] = {}  # by their total: the seconds a step that each step first showed
        self._latest_total: int | None = None
        self._training_total: int | None = None  # loading and evaluation have bars too, but print no loss
        self._mean_step_s: float | None = None
        self._latest_step = 0
        self._health: dict[int, Health] = {}  # by step, of those with a line of metrics
        self._latest_metrics = (0, "")  # with the bar's step
        self._overflowed = False  # since the last such line, by DeepSpeed's word
        self._memory_errors = MemoryErrors()
        self.found = False

    def feed(self, line: str) -> None:
        if "it" in line and "|" in line and (bar := _BAR.search(line)) and float(bar["rate"]):
            step_s = float(bar["rate"]) if bar["unit"] == "s/it" else 1 / float(bar["rate"])
            self._latest_total = int(bar["total"])
            self._latest_step = int(bar["step"])
            self._bars.setdefault(self._latest_total, {}).setdefault(int(bar["step"]), step_s)
        if "{'" in line and _METRICS.search(line):
            self.found = True
            self._training_total = self._training_total or self._latest_total
            if (rate := _MEAN_RATE.search(line)) and float(rate[1]):
                self._mean_step_s = 1 / float(rate[1])
        if "OVERFLOW!" in line:
            self._overflowed = True
        if (start := line.find("{'loss': ")) >= 0:
            self._add_health(line[start:])
        self._memory_errors.feed(line)

    def _add_health(self, metrics: str) -> None:
        """Under `logging_nan_inf_filter`, the default, a loss that is not finite is logged as zero."""
        if self._latest_metrics == (self._latest_step, metrics):  # each node prints them
            return
        self._latest_metrics = (self._latest_step, metrics)
        has_bad_gradients = bool(_BAD_GRADIENTS.search(metrics))
        last_step = next(reversed(self._health), 0)
        step = max(self._latest_step, last_step + 1)  # a bar may be absent, or lag
        if _BAD_LOSS.search(metrics) or (has_bad_gradients and _ZERO_LOSS.search(metrics)):
            self._health[step] = "not finite"
        elif has_bad_gradients or (self._overflowed and step == last_step + 1):
            self._health[step] = "skipped"
        else:
            self._health[step] = "trained"
        self._overflowed = False

    def add_to(self, evidence: Evidence) -> list[str]:
        """Returns why the run could not be used."""
        return evidence.add_runs([self._bars.get(self._training_total or 0, {})], self._plan)

    def _plan(self, shown_s: dict[int, float], notes: list[str]) -> Plan:
        untrained = {step for step, health in self._health.items() if health != "trained"}
        step_s = _steady_step_s(shown_s, untrained)
        self._memory_errors.check(has_timed_steps=step_s is not None)
        oom = self._memory_errors.ran_out
        if not oom:
            check_trained(dict(after_warm_up(list(self._health.items()), from_start=False)))
        if step_s is None and self._mean_step_s:
            step_s = self._mean_step_s
            notes.append(f"{self._path}: it has no progress bar, so the step time includes the warm-up")
        if step_s is None and not oom:
            raise InputError("the Trainer's progress bar shows no step after the warm-up; include its standard error")
        return measured_plan(Reading({}), self._context, {"oom": oom, "step_time_s": step_s})


def _steady_step_s(shown_s: dict[int, float], untrained: set[int]) -> float | None:
    """The moving average remembers a slow first step for dozens more, so each step's own time is recovered from it."""
    if len(shown_s) <= WARM_UP_STEPS:
        return None
    steps = list(shown_s)
    if shown_s[steps[-1]] < SHORTEST_SHOWN_STEP_S:
        return shown_s[steps[-1]]
    # tqdm divides the average by the weight that it has gathered so far, which this undoes.
    averages = [shown_s[step] * (1 - (1 - SMOOTHING) ** updates) for updates, step in enumerate(steps, 1)]
    times_s = [(later - (1 - SMOOTHING) * earlier) / SMOOTHING for earlier, later in pairwise(averages)]
    timed = zip(steps[WARM_UP_STEPS:], times_s[WARM_UP_STEPS - 1 :], strict=True)
    trained_s = [time_s for step, time_s in timed if step not in untrained]
    if not trained_s:
        return None
    steady_s = median(trained_s)
    return steady_s if steady_s > 0 else shown_s[steps[-1]]
