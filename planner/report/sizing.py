"""A sizing's answer, as text."""

import math

from planner.questions.sizing import Point, Sizing
from planner.report import terminal, words
from planner.report.search import step_s
from planner.report.words import printable


def figure(number: float | None) -> str:
    assert number is not None
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def searched_text(done: int, total: int) -> str:
    return f"searched {done} of {total} points"


def sizing_text(sizing: Sizing) -> str:
    job = sizing.plan.job
    name = printable(sizing.plan.model.name)
    head = f"{name}: {words.count(sizing.tokens)} tokens, in sequences of {job.seq_len:,}"
    head += "" if sizing.goal.tokens else " (--tokens was not given)"
    rows = [["", "device", "GPUs", "batch", "step", "MFU", "days", "GPU-hours", "cost" * sizing.priced, ""]]
    rows += [_row(point, sizing) for point in sizing.points]
    lines = ["* is on the Pareto front: no other point is both faster and cheaper."]
    within = f" within {sizing.deadline_days:.4g} days" if sizing.deadline_days else ""
    if sizing.cheapest:
        lines.append(f"Cheapest{within}: {_named(sizing.cheapest, sizing)}")
    lines += [
        f"Fastest: {_named(sizing.front[0], sizing)}",
        f"Fewest GPUs that fit, of these: {_named(sizing.fewest, sizing)}",
    ]
    if sizing.stopped:
        gap = max(point.gap or 0 for point in sizing.points)
        lines.append(f"The search stopped early ({sizing.stopped}). A point's best plan may be {gap:.1%} faster.")
    sections = [f"{head}\n{terminal.table(rows, left=(0, 1, 9))}", "\n".join(lines)]
    if sizing.cheapest:
        sections += [terminal.job_lines(sizing.plan), f"Recommended\n{terminal.plan_lines(sizing.plan)}"]
    return "\n\n".join(sections)


def _row(point: Point, sizing: Sizing) -> list[str]:
    start = ["*" * point.on_front, point.device, f"{point.gpus:,}", f"{point.batch:,}"]
    if not (point.plan and point.plan.predicted):
        over = point.over_gib is not None and f"too large: {max(point.over_gib, 0.1):,.1f} GiB a GPU over"
        return [*start, *[""] * 5, over or point.reason or point.outcome]
    return [
        *start,
        words.seconds(step_s(point.plan)),
        f"{point.plan.predicted.mfu:.0%}",
        figure(point.days),
        figure(point.gpu_hours),
        figure(point.cost) * sizing.priced,
        words.layout(point.plan.chosen).partition(", micro-batch")[0],
    ]


def _named(point: Point, sizing: Sizing) -> str:
    batch = f" at batch {point.batch:,}" if len({other.batch for other in sizing.points}) > 1 else ""
    cost = f"a cost of {figure(point.cost)}" if sizing.priced else f"{figure(point.cost)} GPU-hours"
    return f"{point.gpus:,} x {point.device}{batch}, {figure(point.days)} days, {cost}"


def missed_deadline(sizing: Sizing) -> str:
    fastest = _named(sizing.chosen, sizing)
    assert sizing.chosen.days and sizing.deadline_days
    needed = math.ceil(sizing.chosen.gpus * sizing.chosen.days / sizing.deadline_days)
    return (
        f"no point meets the deadline of {sizing.deadline_days:.4g} days; the fastest is {fastest}. "
        f"At that efficiency it takes {needed:,} GPUs."
    )
