"""A search's progress and answer, as text."""

import math
import sys
import time

from planner.optimize.result import Progress, SearchResult
from planner.plan import Plan
from planner.report import terminal, words
from simulator.spec import Strategy

TIE = 0.02  # layouts this close swap places in real sweeps
REPORT_EVERY_S = {True: 0.1, False: 5}  # on a terminal, and in a log


class ProgressLine:
    """One line on standard error, rewritten in place on a terminal."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown_at = time.monotonic()
        self.say("searching")

    def say(self, text: str) -> None:
        print(f"\r\x1b[K{text}" if self._live else text, end="" if self._live else "\n", file=sys.stderr, flush=True)

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() - self._shown_at >= REPORT_EVERY_S[self._live] and progress.bound_s > 0:
            self._shown_at = time.monotonic()
            found = f"best {words.seconds(progress.best_s)}, gap {progress.best_s / progress.bound_s - 1:.1%}"
            self.say(f"searching: {progress.trials} trials, {found if progress.best_s < math.inf else 'no plan yet'}")

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self.say("")


def step_s(plan: Plan) -> float:
    assert plan.predicted
    return plan.predicted.step_time_s


def search_text(result: SearchResult) -> str:
    plan = result.plan
    proof = f"No plan among {result.layouts:,} layouts is "
    proof += f"more than {math.ceil(result.gap * 1000) / 1000:.1%} faster" if result.gap else "faster"
    proof += ", by this estimate." + (f" The search stopped early ({result.stopped})." if result.stopped else "")
    sections = [terminal.job_lines(plan), f"Recommended\n{terminal.plan_lines(plan)}"]
    if result.alternatives:
        sections.append(
            f"Runners-up\n{terminal.table([_runner_up(other, plan) for other in result.alternatives], left=(2, 3))}"
        )
    if result.baseline:
        sections.append(_against(result.baseline, plan))
    tips = [proof]
    if result.stopped == "effort limit":
        tips.append("--time-limit SECONDS lets it go on.")
    if result.per_stage_gain:
        tips.append(f"--per-stage-recompute would make this layout {result.per_stage_gain:.1%} faster.")
    if result.better_batches:
        batches = " or ".join(map(str, result.better_batches))
        tips.append(
            f"A batch of {plan.job.global_batch} limits data parallelism on {plan.cluster.gpus} GPUs; "
            f"--global-batch {batches} would not."
        )
    return "\n\n".join([*sections, "\n".join(tips)])


def _runner_up(other: Plan, best: Plan) -> tuple[str, ...]:
    assert other.predicted
    slower = step_s(other) / step_s(best) - 1
    memory = max(rank.needed_gib for rank in other.predicted.memory_by_rank)
    described = f"{words.layout(other.chosen)}, recompute {words.recompute(other.chosen)}".removesuffix(
        ", recompute none"
    )
    return words.seconds(step_s(other)), f"{memory:.0f} GiB", "a tie" if slower < TIE else f"+{slower:.0%}", described


def _against(baseline: Plan, plan: Plan) -> str:
    assert baseline.predicted
    gain = step_s(baseline) / step_s(plan) - 1
    outcome = (
        "a tie" if abs(gain) < TIE else f"{gain:.0%} more throughput" if gain > 0 else f"{-gain:.0%} less throughput"
    )
    lines = [
        f"Against the input's strategy ({words.seconds(step_s(baseline))}, "
        f"{terminal.verdict(baseline.predicted)}): {outcome}"
    ]
    lines += [f"  {baseline.framework} would refuse it: {objection}" for objection in baseline.objections]
    changed = changes(baseline.chosen, plan.chosen)
    return "\n".join([*lines, terminal.table(changed, left=(0, 1, 2, 3)) if changed else "  It is the same strategy."])


def changes(old: Strategy, new: Strategy) -> list[tuple[str, str, str, str]]:
    def show(value: object) -> str:
        if isinstance(value, tuple):
            return (", ".join(value) if not value or isinstance(value[0], str) else words.runs(value)) or "none"
        return str(value).lower()

    idle = {
        "cp_mode": new.cp == 1,
        "sequence_parallel": new.tp == 1,
        "overlap_tp": new.tp == 1,
        "layers_per_stage": new.pp == 1,
    }
    pairs = ((name, getattr(old, name), getattr(new, name)) for name in Strategy.model_fields if not idle.get(name))
    return [(name, show(before), "->", show(after)) for name, before, after in pairs if before != after]
