"""The report's charts, as plotly figures in plain data."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

from planner.plan import Plan
from planner.questions.verdict import Advice
from planner.report import words
from simulator.arithmetic import ceil_div
from simulator.spec import GIB
from simulator.step.prediction import Prediction
from simulator.timeline.memory import curve
from simulator.timeline.step import Timeline

Figure = dict[str, Any]

# Okabe and Ito's colours, which people with colour blindness can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PINK = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
GREY, PALE = "#9aa5b1", "#cbd2d9"
GRID = "rgba(128,140,155,0.2)"  # these two suit a light page and a dark one
CLEAR = "rgba(0,0,0,0)"
_PASSES = (("Forward", BLUE, SKY), ("Backward", ORANGE, "#f6d587"), ("Weight gradients", GREEN, "#6fd0b2"))
_KINDS_OF_TIME = {
    "Computing": (BLUE, ("matmul", "attention", "elementwise", "optimizer")),
    "Recomputing": (PINK, ("recompute",)),
    "Communicating": (ORANGE, ("tp", "cp", "ep", "dp", "offload")),
    "Waiting": (GREY, ("bubble", "host", "data", "imbalance")),
}
MOST_TICKS = 16


class Dot(NamedTuple):
    x: float
    y: float
    label: str


def _figure(traces: list[dict[str, Any]], height: int, x: dict[str, Any], y: dict[str, Any], **more: Any) -> Figure:
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 4}
    layout = {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 34, "b": 8},
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12},  # the page gives the colour
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
        "xaxis": axis | x,
        "yaxis": axis | y,
    }
    return {"data": traces, "layout": layout | more}


def _titled(text: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": text, "standoff": 8}, **more}


def _limit(axis: str, value: float, label: str) -> dict[str, Any]:
    """A dashed line across the chart, at `value` on `axis`."""
    other = "x" if axis == "y" else "y"
    ends = {f"{axis}0": value, f"{axis}1": value, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    place = {axis: value, f"{other}ref": "paper", other: 1, "xanchor": "right", "showarrow": False}
    place["yanchor"] = "bottom" if axis == "y" else "top"  # clear of the legend
    return {
        "shapes": [{"type": "line", **ends, "line": {"color": RED, "width": 1.5, "dash": "dash"}}],
        "annotations": [{"text": label, **place, "font": {"color": RED, "size": 11}}],
    }


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")


def schedule(timeline: Timeline) -> Figure:
    ranks = range(timeline.shape.pp)
    works = [(rank, work) for rank in ranks for work in timeline.works(rank) if work.end_s > work.start_s]
    traces = []
    bar = {"type": "bar", "orientation": "h", "width": 0.8}
    for direction, (name, *shades) in enumerate(_PASSES):
        for shade, colour in enumerate(shades):
            own = [(rank, work) for rank, work in works if (work.direction, work.chunk % 2) == (direction, shade)]
            trace = {
                "name": f"{name}, odd chunks" if shade else name,
                "y": [rank for rank, _ in own],
                "base": [_rounded(work.start_s) for _, work in own],
                "x": [_rounded(work.end_s - work.start_s) for _, work in own],
                "customdata": [[w.micro_batch, w.stage, round(1e3 * (w.end_s - w.start_s), 2)] for _, w in own],
                "hovertemplate": f"{name} of micro-batch %{{customdata[0]}}<br>"
                "stage %{customdata[1]}, %{customdata[2]} ms<extra></extra>",
                "marker": {"color": colour, "line": {"color": "white", "width": 0}},
                # The page adds numbers and borders whenever few enough passes are in view.
                "textposition": "inside",
                "insidetextanchor": "middle",
                "textangle": 0,
            }
            if own:
                traces.append(bar | trace)
    tail = {
        "name": "Sync and optimizer",
        "y": list(ranks),
        "base": timeline.pipeline_s,
        "x": [time_s + timeline.step.table.step_s for time_s in timeline.step.timing.tails_s],
        "hovertemplate": "Gradient sync and optimizer<extra></extra>",
        "marker": {"color": PINK},
    }
    return _figure(
        [*traces, bar | tail],
        110 + min(30 * len(ranks), 480),
        _titled("Time in seconds", range=[0, timeline.step_s], showgrid=False),
        _titled("Pipeline rank", range=[len(ranks) - 0.5, -0.5], showgrid=False, **_whole_ticks(len(ranks))),
        barmode="overlay",
        plot_bgcolor=GRID,
        uniformtext={"mode": "hide", "minsize": 9},
    )


def _whole_ticks(count: int) -> dict[str, Any]:
    return {"tick0": 0, "dtick": ceil_div(count, MOST_TICKS), "fixedrange": True}


def memory_by_rank(predicted: Prediction, judged: Advice) -> Figure:
    ranks = predicted.memory_by_rank
    parts = {
        "Weights": (BLUE, [rank.weights_gib for rank in ranks]),
        "Gradients": (SKY, [rank.gradients_gib for rank in ranks]),
        "Optimizer": (PINK, [rank.optimizer_gib for rank in ranks]),
        "Activations": (GREEN, [rank.activations_gib for rank in ranks]),
        "Temporary": (ORANGE, [rank.temporary_gib for rank in ranks]),
        "Runtime": (GREY, [rank.needed_gib - rank.allocated_gib for rank in ranks]),
    }
    if judged.limit_gib == predicted.capacity_gib:  # a margin that was given lowers the limit instead
        parts["Safety margin"] = (PALE, [rank.margin_gib for rank in ranks])
    bar = {"type": "bar", "x": list(range(len(ranks))), "hovertemplate": "rank %{x}: %{y:.2f} GiB"}
    traces = [bar | {"name": name, "y": sizes, "marker": {"color": colour}} for name, (colour, sizes) in parts.items()]
    x = _titled("Pipeline rank", range=[-0.6 - (len(ranks) == 1), len(ranks) - 0.4 + (len(ranks) == 1)])
    x |= {"tickvals": list(range(0, len(ranks), ceil_div(len(ranks), MOST_TICKS)))}
    labelled = range(len(ranks)) if len(ranks) <= MOST_TICKS else [judged.fullest_rank]
    totals = {
        "type": "scatter",
        "mode": "text",
        "name": "Needed",
        "showlegend": False,
        "hoverinfo": "skip",
        "x": list(labelled),
        "y": [sum(sizes[rank] for _, sizes in parts.values()) for rank in labelled],
        "text": [f"{ranks[rank].needed_gib:.1f}" for rank in labelled],
        "textposition": "top center",
    }
    return _against_limit([*traces, totals], x, predicted, judged, barmode="stack")


def memory_over_time(timeline: Timeline, predicted: Prediction, judged: Advice) -> Figure:
    """The fullest rank, then both ends and the middle of the pipeline."""
    pp = len(predicted.memory_by_rank)
    ranks = sorted({judged.fullest_rank, 0, pp - 1, pp // 2})
    traces = []
    for rank, colour in zip(ranks, (BLUE, GREEN, ORANGE, PINK), strict=False):
        points = curve(timeline, rank)
        memory = predicted.memory_by_rank[rank]
        runtime_gib = memory.needed_gib - memory.allocated_gib
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": f"Rank {rank}",
                "x": [_rounded(time_s) for time_s, _ in points],
                "y": [round(size / GIB + runtime_gib, 3) for _, size in points],
                "line": {"color": colour, "width": 1.3},
                "hovertemplate": "%{y:.2f} GiB at %{x:.3f} s",
            }
        )
    return _against_limit(traces, _titled("Time in seconds"), predicted, judged)


def _against_limit(
    traces: list[dict[str, Any]], x: dict[str, Any], predicted: Prediction, judged: Advice, **more: Any
) -> Figure:
    capacity_gib = predicted.capacity_gib
    top_gib = 1.1 * max(capacity_gib, *(rank.needed_gib + rank.margin_gib for rank in predicted.memory_by_rank))
    y = _titled("GiB on each device", range=[0, top_gib])
    name = "Capacity" if judged.limit_gib == capacity_gib else "Capacity less your margin:"
    return _figure(traces, 320, x, y, **_limit("y", judged.limit_gib, f"{name} {judged.limit_gib:.1f} GiB"), **more)


def time_by_cause(plan: Plan, predicted: Prediction) -> Figure:
    times = predicted.time_by_cause_s
    traces = []
    for name, (colour, causes) in _KINDS_OF_TIME.items():
        if own := [cause for cause in causes if cause in times]:
            traces.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": f"{name} {sum(times[cause] for cause in own) / predicted.step_time_s:.0%}",
                    "y": [words.cause(cause, plan) for cause in own],
                    "x": [times[cause] for cause in own],
                    "text": [f"{times[cause] / predicted.step_time_s:.1%}" for cause in own],
                    "textposition": "outside",
                    "cliponaxis": False,
                    "hovertemplate": "%{y}: %{x:.3f} s<extra></extra>",
                    "marker": {"color": colour},
                }
            )
    x = _titled("Seconds of each step", range=[0, 1.12 * max(times.values())])
    y = {"categoryorder": "total ascending", "ticksuffix": " ", "showgrid": False}
    return _figure(traces, 100 + 22 * len(times), x, y, barmode="overlay")


def _dots(name: str, dots: Sequence[Dot], mode: str = "markers", **marker: Any) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": mode,
        "name": name,
        "x": [dot.x for dot in dots],
        "y": [dot.y for dot in dots],
        "hovertext": [escape(dot.label, quote=False).replace("\n", "<br>") for dot in dots],  # plotly reads tags
        "hoverinfo": "text",
        "marker": {"size": 9, "line": {"color": "white", "width": 1}} | marker,
        "line": {"color": marker["color"], "width": 1.5},
    }


def _chosen(dot: Dot) -> dict[str, Any]:
    return _dots("Recommended", [dot], color=ORANGE, symbol="star", size=18)


def candidates(chosen: Dot, others: Sequence[Dot], given: Sequence[Dot], capacity_gib: float) -> Figure:
    traces = [_dots("Others", others, color=BLUE), _dots("Your input", given, color=PINK, symbol="diamond", size=13)]
    x = _titled("GiB needed on the fullest device")
    y = _titled("Seconds a step")
    limit = _limit("x", capacity_gib, f"Capacity {capacity_gib:.1f} GiB")
    return _figure([*(trace for trace in traces if trace["x"]), _chosen(chosen)], 380, x, y, **limit)


def pareto(
    chosen: Dot, front: Sequence[Dot], others: Sequence[Dot], cost: str, unit: str, deadline: float | None
) -> Figure:
    """`unit` is that of the dots' times and of the deadline."""
    traces = [_dots("Pareto front", front, "lines+markers", color=BLUE), _dots("Beaten", others, color=GREY)]
    traces = [*(trace for trace in traces if trace["x"]), _chosen(chosen) | {"name": "Shown on this page"}]
    limit = _limit("x", deadline, f"Deadline {deadline:.4g} {unit}") if deadline else {}
    return _figure(traces, 380, _titled(f"{unit.capitalize()} of training", rangemode="tozero"), _titled(cost), **limit)
