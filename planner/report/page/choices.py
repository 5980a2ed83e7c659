"""The report's account of a search or a sizing: what else was tried, and why it lost."""

import math
from typing import NamedTuple

from planner.optimize.result import Candidate, SearchResult
from planner.plan import Plan
from planner.questions.sizing import Point, Sizing
from planner.report import terminal, words
from planner.report.page import charts
from planner.report.page.charts import Dot, Figure
from planner.report.page.markup import Html, Number, section, sortable, tag
from planner.report.search import TIE, step_s
from planner.report.sizing import failures_text, figure, in_time_unit, run_length, time_unit
from planner.report.why import LEAST_SHARE, MOST_CAUSES
from planner.scenarios import priced
from simulator.layers.hook import Hook
from simulator.spec import Strategy

MOST_ROWS = 500
_UNKNOWN = Number(1e300, "")  # sorts last


class _Row(NamedTuple):
    strategy: Strategy
    time_s: float | None
    needed_gib: float | None
    why: str


def _described(s: Strategy) -> str:
    return "\n".join(filter(None, [words.layout(s), words.features(s), f"recompute {words.recompute(s)}"]))


def _priced_row(plan: Plan, why: str) -> _Row:
    assert plan.predicted
    needed = max(rank.needed_gib for rank in plan.predicted.memory_by_rank)
    return _Row(plan.chosen, plan.predicted.step_time_s, needed, why)


def _against(time_s: float, best: Plan) -> str:
    slower = time_s / step_s(best) - 1
    return f"{abs(slower):.1%} {'slower' if slower >= 0 else 'faster'}"


def _why_slower(plan: Plan, best: Plan) -> str:
    """By how much, and the losses and gains that add up to that."""
    assert plan.predicted and best.predicted
    own = plan.predicted.time_by_cause_s
    winners = best.predicted.time_by_cause_s
    extra_s = {cause: own.get(cause, 0) - winners.get(cause, 0) for cause in own | winners}
    largest = sorted(extra_s, key=lambda cause: -abs(extra_s[cause]))[:MOST_CAUSES]
    least_s = LEAST_SHARE * step_s(best)
    terms = {words.CAUSES[cause]: extra_s[cause] for cause in largest if abs(extra_s[cause]) > least_s}
    rest_s = step_s(plan) - step_s(best) - sum(terms.values())
    if abs(rest_s) > least_s:
        terms["the rest"] = rest_s

    text = _against(step_s(plan), best)
    if abs(step_s(plan) / step_s(best) - 1) < TIE:
        text += " (a tie)"
    signed = [f"{name} {'+' if time_s > 0 else '-'}{words.seconds(abs(time_s))}" for name, time_s in terms.items()]
    return f"{text}: {', '.join(signed)}" if signed else text


def _lost(candidate: Candidate, best: Plan, hook: Hook | None) -> _Row:
    if candidate.step_time_s is not None:
        plan = priced(best.replace(strategy=candidate.strategy, job=candidate.job or best.job), hook)
        return _priced_row(plan, _why_slower(plan, best))
    if candidate.bound_s is None:
        return _Row(candidate.strategy, None, None, "No split of its layers fits in memory")
    if candidate.bound_s < step_s(best):
        return _Row(candidate.strategy, None, None, f"Not worked out; may be up to {_against(candidate.bound_s, best)}")
    return _Row(candidate.strategy, None, None, f"Ruled out: at least {_against(candidate.bound_s, best)}")


def search_section(result: SearchResult, hook: Hook | None) -> tuple[Html, Figure]:
    assert result.plan.predicted
    best = _priced_row(result.plan, "Recommended")
    given = []
    lost = [candidate for candidate in result.candidates if candidate.outcome != "best"]
    rows = [_lost(candidate, result.plan, hook) for candidate in lost[:MOST_ROWS]]
    if (baseline := result.baseline) and baseline.predicted:
        reasons = [f"Your input, {_why_slower(baseline, result.plan)}"]
        reasons += [] if baseline.predicted.safe else [terminal.verdict(baseline)]
        reasons += [f"{baseline.framework} would refuse it: {why}{baseline.doubt()}" for why in baseline.objections]
        given.append(_priced_row(baseline, "; ".join(reasons)))

    def dots(some: list[_Row]) -> list[Dot]:
        return [
            Dot(needed, time_s, f"{_described(strategy)}\n{words.seconds(time_s)}, {needed:.1f} GiB\n{why}")
            for strategy, time_s, needed, why in some
            if time_s is not None and needed is not None
        ]

    chart = charts.candidates(dots([best])[0], dots(rows), dots(given), result.plan.predicted.capacity_gib)
    cells: list[list[str | Number]] = [
        [
            words.layout(strategy),
            words.features(strategy),
            words.recompute(strategy) if time_s else "",
            Number(time_s, words.seconds(time_s)) if time_s else _UNKNOWN,
            Number(needed, f"{needed:.1f} GiB") if needed else _UNKNOWN,
            why,
        ]
        for strategy, time_s, needed, why in (best, *given, *rows)
    ]
    faster = f"more than {math.ceil(result.gap * 1000) / 1000:.1%} faster" if result.gap else "faster"
    lead = (
        f"By this estimate, none of {result.layouts:,} possible layouts is {faster}. "
        f"The search worked out {len(result.candidates):,} of them, and bounded the rest. "
        "Lower in the chart is faster, and further left leaves more memory free. "
        f"Plans within {TIE:.0%} of each other can swap places on real hardware."
    )
    lead += f" The search stopped early ({result.stopped})." if result.stopped else ""
    lead += f" The best {MOST_ROWS} of the others are shown." if len(lost) > MOST_ROWS else ""
    table = sortable(("Layout", "With", "Recompute", "Step", "Memory", "Why it lost"), cells, 0)
    notes = (tag("p", f"Note: {note}") for note in result.notes)
    return section("What else was tried", lead, tag("div", id="candidates"), table, *notes), chart


def _size(point: Point) -> str:
    return f"{point.gpus:,} x {point.device}, batch {point.batch:,}"


def _duration(days: float, sizing: Sizing) -> str:
    return f"{figure(in_time_unit(days, sizing))} {time_unit(sizing)}"


def _standing(point: Point, sizing: Sizing) -> str:
    if point.days is None or point.cost is None:
        over = f": {point.over_gib:,.1f} GiB a device over" if point.over_gib else ""
        reasons = {"too large": f"Nothing fits in memory{over}", "illegal": f"No layout is legal: {point.reason}"}
        return reasons.get(point.outcome, "Not searched")
    late = sizing.deadline_days is not None and point.days > sizing.deadline_days
    if point == sizing.chosen:
        return "The fastest, but it misses the deadline" if late else "Recommended"
    if point.on_front:
        return "On the front, but misses the deadline" if late else "On the front: faster, but it costs more"
    better = next(other for other in reversed(sizing.front) if (other.days or 0) <= point.days)
    return f"Beaten on time and cost by {_size(better)}"


def sizing_section(sizing: Sizing) -> tuple[Html, Figure]:
    unit = "Cost at your prices" if sizing.priced else "GPU-hours"
    points = sorted(sizing.points, key=lambda point: point.days or math.inf)

    def dots(some: list[Point]) -> list[Dot]:
        return [
            Dot(
                in_time_unit(p.days, sizing),
                p.cost,
                f"{_size(p)}\n{_duration(p.days, sizing)}; {unit}: {p.cost:,.0f}\n{_described(p.plan.chosen)}",
            )
            for p in some
            if p.days and p.cost and p.plan
        ]

    beaten = dots([point for point in points if not point.on_front])
    deadline = sizing.deadline_days and in_time_unit(sizing.deadline_days, sizing)
    chart = charts.pareto(dots([sizing.chosen])[0], dots(sizing.front), beaten, unit, time_unit(sizing), deadline)
    cells: list[list[str | Number]] = [
        [
            point.device,
            Number(point.gpus, f"{point.gpus:,}"),
            Number(point.batch, f"{point.batch:,}"),
            Number(point.days, _duration(point.days, sizing)) if point.days else _UNKNOWN,
            Number(point.cost, f"{point.cost:,.0f}") if point.cost else _UNKNOWN,
            words.layout(point.plan.chosen) if point.plan else "",
            _standing(point, sizing),
        ]
        for point in points
    ]
    lead = (
        f"Each point is the best plan for one cluster and batch, training on {run_length(sizing)}. "
        "The line is the Pareto front: no other point is both faster and cheaper. "
    )
    if sizing.cheapest is None:
        lead += "None meets the deadline, so this page shows the fastest."
    else:
        lead += f"This page shows the cheapest{' that meets the deadline' if sizing.deadline_days else ''}."
    lead += f" The search stopped early ({sizing.stopped})." if sizing.stopped else ""
    table = sortable(("Device", "GPUs", "Batch", "Time", unit, "Layout", "Verdict"), cells, points.index(sizing.chosen))
    return section(
        "How many devices to use", lead, tag("div", id="sizing"), table, tag("p", failures_text(sizing))
    ), chart
