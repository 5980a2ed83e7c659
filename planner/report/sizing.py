"""A sizing's answer, as text."""

import math

from planner.questions.sizing import Point, Sizing, run_job
from planner.report import terminal, words
from planner.report.search import step_s
from planner.report.words import printable

HOURS_A_DAY = 24
MINUTE_S = 60


def figure(number: float | None) -> str:
    assert number is not None
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def searched_text(done: int, total: int) -> str:
    return f"searched {done} of {total} points"


def time_unit(sizing: Sizing) -> str:
    return "hours" if sizing.counts_samples else "days"


def in_time_unit(days: float | None, sizing: Sizing) -> float:
    assert days is not None
    return days * HOURS_A_DAY if sizing.counts_samples else days


def run_length(sizing: Sizing) -> str:
    """What is trained on, and whether that was assumed."""
    given = sizing.plan.job
    if not sizing.counts_samples:
        tokens = f"{words.count(sizing.tokens)} tokens, in sequences of {given.seq_len:,}"
        return tokens if sizing.goal.tokens else f"{tokens} (--tokens was not given)"
    job = run_job(sizing.plan)
    if job.max_steps:
        return f"{job.max_steps:,} steps"
    epochs = "1 epoch" if job.epochs == 1 else f"{job.epochs:g} epochs"
    samples = f"{epochs} of {job.samples:,} samples"
    return samples if given.samples else f"{samples} (--samples was not given)"


def failures_text(sizing: Sizing) -> str:
    reliability = sizing.goal.reliability
    interval_s = sizing.chosen.checkpoint_interval_s
    if interval_s is None:
        return "Times leave out failures and checkpoints."
    return (
        f"Times include a failure every {reliability.gpu_hours_per_failure:,.0f} GPU-hours, restarts of "
        f"{reliability.restart_s / MINUTE_S:.3g} minutes, "
        f"and checkpoints that pause {reliability.checkpoint_pause_s:g} s.\n"
        f"Goodput is the share of the time that is left for training. On {sizing.chosen.gpus:,} GPUs it is highest "
        f"with a checkpoint every {figure(interval_s / MINUTE_S)} minutes."
    )


def sizing_text(sizing: Sizing) -> str:
    head = f"{printable(sizing.plan.model.name)}: {run_length(sizing)}"
    headings = ["", "device", "GPUs", "batch", "step", "tokens/s/GPU", "TFLOP/s/GPU", "MFU", "goodput"]
    headings += [time_unit(sizing), "GPU-hours", "cost" if sizing.priced else "", ""]
    rows = [headings, *(_row(point, sizing, len(headings)) for point in sizing.points)]
    table = terminal.table(rows, left=(0, 1, len(headings) - 1))
    legend = f"* is on the Pareto front: no other point is both faster and cheaper.\n{failures_text(sizing)}"
    sections = [f"{head}\n{table}", legend, "\n".join(_conclusions(sizing))]
    if sizing.cheapest:
        sections += [terminal.job_lines(sizing.plan), f"Recommended\n{terminal.plan_lines(sizing.plan)}"]
    return "\n\n".join(sections)


def _conclusions(sizing: Sizing) -> list[str]:
    lines = []
    if sizing.cheapest:
        within = f" within {deadline_text(sizing)}" if sizing.deadline_days else ""
        lines.append(f"Cheapest{within}: {_named(sizing.cheapest, sizing)}")
    lines.append(f"Fastest: {_named(sizing.front[0], sizing)}")
    lines.append(f"Fewest GPUs that fit, of these: {_named(sizing.fewest, sizing)}")
    for point in sizing.points:
        if smaller := sizing.as_fast_on_fewer(point):
            idle = point.gpus - smaller.gpus
            lines.append(f"{smaller.gpus:,} x {point.device} are as fast as {point.gpus:,}: leave {idle:,} idle.")
    if sizing.stopped:
        gap = max(point.gap or 0 for point in sizing.points)
        lines.append(f"The search stopped early ({sizing.stopped}). A point's best plan may be {gap:.1%} faster.")
    return list(dict.fromkeys(lines))


def _row(point: Point, sizing: Sizing, columns: int) -> list[str]:
    start = ["*" if point.on_front else "", point.device, f"{point.gpus:,}", f"{point.batch:,}"]
    if not (point.plan and point.plan.predicted):
        why = point.reason or point.outcome
        if point.over_gib is not None:
            why = f"too large: {max(point.over_gib, 0.1):,.1f} GiB a GPU over"
        return [*start, *[""] * (columns - len(start) - 1), why]
    return [
        *start,
        words.seconds(step_s(point.plan)),
        figure(point.plan.tokens_per_s_per_gpu()),
        figure(point.plan.tflops_per_gpu()),
        f"{point.plan.predicted.mfu:.0%}",
        f"{point.goodput:.1%}",
        figure(in_time_unit(point.days, sizing)),
        figure(point.gpu_hours),
        figure(point.cost) if sizing.priced else "",
        words.layout(point.plan.chosen),
    ]


def _named(point: Point, sizing: Sizing) -> str:
    batch = f" at batch {point.batch:,}" if len({other.batch for other in sizing.points}) > 1 else ""
    cost = f"a cost of {figure(point.cost)}" if sizing.priced else f"{figure(point.cost)} GPU-hours"
    duration = f"{figure(in_time_unit(point.days, sizing))} {time_unit(sizing)}"
    return f"{point.gpus:,} x {point.device}{batch}, {duration}, {cost}"


def deadline_text(sizing: Sizing) -> str:
    return f"{in_time_unit(sizing.deadline_days, sizing):.4g} {time_unit(sizing)}"


def missed_deadline(sizing: Sizing) -> str:
    fastest = _named(sizing.chosen, sizing)
    assert sizing.chosen.days and sizing.deadline_days
    needed = math.ceil(sizing.chosen.gpus * sizing.chosen.days / sizing.deadline_days)
    return (
        f"no point meets the deadline of {deadline_text(sizing)}; the fastest is {fastest}. "
        f"At that efficiency it takes {needed:,} GPUs."
    )
