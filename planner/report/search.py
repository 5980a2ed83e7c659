"""A search's progress and answer, as text."""

import math
import sys
import time

from planner.optimize.result import Progress, SearchResult
from planner.plan import Plan
from planner.report import terminal, words
from planner.report.trials.measured import measured_rows
from searchspaces.knobs import DISPATCHER_LIBRARIES, offloaded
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
    sections = [terminal.job_lines(plan), f"Recommended\n{terminal.plan_lines(plan)}"]
    if lines := choice_lines(result):
        sections.append("\n".join(lines))
    if result.alternatives:
        rows = [_runner_up(other, plan) for other in result.alternatives]
        sections.append(f"Runners-up\n{terminal.table(rows, left=(2, 3))}")
    if result.baseline:
        sections.append(_against(result.baseline, plan))
    return "\n\n".join([*sections, "\n".join([proof_line(result), *tip_lines(result)])])


def proof_line(result: SearchResult) -> str:
    faster = f"more than {math.ceil(result.gap * 1000) / 1000:.1%} faster" if result.gap else "faster"
    line = f"No plan among {result.layouts:,} layouts is {faster}, by this estimate."
    for handicap in result.handicaps:
        line += f"\nPlans that {handicap.what} count as {handicap.share:.0%} slower, unless {handicap.flags} is given."
    return f"{line} The search stopped early ({result.stopped})." if result.stopped else line


def choice_lines(result: SearchResult) -> list[str]:
    """What the search chose beside the strategy, and what that takes."""
    lines = []
    if result.choices:
        lines.append(f"The search also chose: {', '.join(result.choices)}.")
    if result.libraries:
        lines.append(f"The plan needs {' and '.join(result.libraries)} installed.")
        if other := result.without_libraries:
            slower = step_s(other) / step_s(result.plan) - 1
            lines.append(f"The best plan found without: {words.seconds(step_s(other))} ({slower:+.0%}),")
            lines.append(f"  {_described(other, result.plan)}")
        elif not result.stopped:
            lines.append("No plan that fits was found without.")
    if result.changes_checkpoints and result.plan.chosen.zero >= 2:
        lines.append("Megatron FSDP saves checkpoints as fsdp_dtensor, not torch_dist; --zero 1 avoids that.")
    elif result.changes_checkpoints:
        lines.append("Without Megatron FSDP, checkpoints are torch_dist, not fsdp_dtensor; --zero 2,3 avoids that.")
    return lines


def tip_lines(result: SearchResult) -> list[str]:
    """What might do better, and when the winner might not."""
    plan = result.plan
    lines = []
    if result.stopped == "effort limit":
        lines.append("--time-limit SECONDS lets it go on.")
    for name, larger in result.limits_touched.items():
        own = getattr(plan.chosen, name)
        lines.append(f"{name} {own} is the most that the search tries by itself; --{name} {larger} goes further.")
    for reversal in result.reversals:
        other = words.layout(result.alternatives[reversal.alternative].chosen)
        lines.append(f"On a {reversal.cause} half as fast, a runner-up would be {reversal.gain:.0%} faster: {other}.")
    for suggestion in result.suggestions:
        line = f"{suggestion.flags} would make this layout {suggestion.gain:.0%} faster"
        if not suggestion.keeps_layout:
            line = f"With {suggestion.flags}, a search finds a safe plan that is {suggestion.gain:.0%} faster"
        if suggestion.changes_numerics:
            line += ", but changes the numerics"
        lines.append(f"{line}; it needs {suggestion.library}." if suggestion.library else f"{line}.")
    if result.per_stage_gain:
        lines.append(f"--per-stage-recompute would make this layout {result.per_stage_gain:.1%} faster.")
    if fewer := result.fewer_gpus:
        lines.append(
            f"{fewer.cluster.gpus:,} GPUs are as fast or faster, at {words.seconds(step_s(fewer))}: "
            f"leave {plan.cluster.gpus - fewer.cluster.gpus:,} idle with --gpus {fewer.cluster.gpus} "
            f"--global-batch {plan.job.global_batch}."
        )
    if result.better_batches:
        batches = " or ".join(map(str, result.better_batches))
        lines.append(
            f"A batch of {plan.job.global_batch} limits data parallelism on {plan.cluster.gpus} GPUs; "
            f"--global-batch {batches} would not."
        )
    return lines


def _described(other: Plan, best: Plan) -> str:
    """Its layout and recompute, and the knobs in which it differs from the best plan."""
    parts = [words.layout(other.chosen)]
    if (recompute := words.recompute(other.chosen)) != "none":
        parts.append(f"recompute {recompute}")
    own, theirs = (_knob_words(plan) for plan in (other, best))
    parts += [text for text in own.values() if text not in theirs.values()]
    parts += [f"no {name}" for name in theirs if name not in own and name != "dispatcher"]
    return ", ".join(parts)


def _knob_words(plan: Plan) -> dict[str, str]:
    """What the plan has on, of the things that a search may choose."""
    job = plan.job
    on = {}
    if job.cuda_graphs:
        on["CUDA graphs"] = "CUDA graphs"
    if job.fused_kernels:
        on["Liger"] = "Liger"
    if job.activation_offload:
        on["offloading"] = offloaded(plan.chosen.activation_offload_share).words
    if plan.model.moe and plan.chosen.ep > 1:
        on["dispatcher"] = DISPATCHER_LIBRARIES.get(job.moe_dispatcher, "plain all-to-all")
    return on


def _runner_up(other: Plan, best: Plan) -> tuple[str, ...]:
    assert other.predicted
    slower = step_s(other) / step_s(best) - 1
    memory_gib = max(rank.needed_gib for rank in other.predicted.memory_by_rank)
    time = words.seconds(step_s(other))
    if "step_time_s" in other.predicted.measured:
        time += " (measured)"
    return time, f"{memory_gib:.0f} GiB", "a tie" if abs(slower) < TIE else f"{slower:+.0%}", _described(other, best)


def _against(baseline: Plan, plan: Plan) -> str:
    assert baseline.predicted
    gain = step_s(baseline) / step_s(plan) - 1
    outcome = f"{abs(gain):.0%} {'more' if gain > 0 else 'less'} throughput"
    if abs(gain) < TIE:
        outcome = "a tie"
    verdict = terminal.verdict(baseline)
    doubt = words.printable(baseline.doubt())
    lines = [f"Against the input's strategy ({words.seconds(step_s(baseline))}, {verdict}): {outcome}"]
    lines += [f"  {label:9} {text}" for label, text in measured_rows(baseline)]
    lines += [f"  {baseline.framework} would refuse it: {why}{doubt}" for why in baseline.objections]
    changed = changes(baseline.chosen, plan.chosen)
    for key, before in baseline.job:
        if before != (after := getattr(plan.job, key)):
            changed.append((key, _shown(before), "->", _shown(after)))
    return "\n".join([*lines, terminal.table(changed, left=(0, 1, 2, 3)) if changed else "  It is the same strategy."])


def changes(old: Strategy, new: Strategy) -> list[tuple[str, str, str, str]]:
    idle = {
        "cp_mode": new.cp == 1,
        "sequence_parallel": new.tp == 1,
        "overlap_tp": new.tp == 1,
        "layers_per_stage": new.pp == 1,
    }
    pairs = ((name, getattr(old, name), getattr(new, name)) for name in Strategy.model_fields if not idle.get(name))
    return [(name, _shown(before), "->", _shown(after)) for name, before, after in pairs if before != after]


def _shown(value: object) -> str:
    if not isinstance(value, tuple):
        return f"{value:.3g}" if isinstance(value, float) else str(value).lower()
    if not value:
        return "none"
    return ", ".join(value) if isinstance(value[0], str) else words.runs(value)
