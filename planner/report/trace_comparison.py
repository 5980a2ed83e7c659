"""A merged trace, and its comparison with a plan, as text."""

from pathlib import Path

from planner.evidence.traces.compare import Comparison, Pair
from planner.evidence.traces.merge import Merged
from planner.report.terminal import table

MOST_STRAGGLERS_SHOWN = 8
COLUMNS = ("forward", "backward", "communication", "optimizer", "idle", "step")


def merged_line(merged: Merged, output: Path) -> str:
    ranks = f"{merged.ranks:,} {'rank' if merged.ranks == 1 else 'ranks'}"
    return f"Wrote {merged.events:,} events of {ranks} to {output}."


def _ms(time_s: float | None, digits: int = 1) -> str:
    return "-" if time_s is None else f"{1e3 * time_s:,.{digits}f}"


def _both(pair: Pair, digits: int = 1) -> str:
    return f"{_ms(pair.measured_s, digits)} / {_ms(pair.predicted_s, digits)}"


def comparison_lines(comparison: Comparison) -> str:
    step = comparison.step
    largest = comparison.largest_difference
    ranks = comparison.pipeline_ranks
    assert step.measured_s
    rows = [(f"rank {row.pipeline_rank}", *(_both(row.times[name]) for name in COLUMNS)) for row in ranks]
    blocks = [
        f"Step: {_ms(step.measured_s)} ms measured (median of {comparison.steps}), "
        f"{_ms(step.predicted_s)} ms predicted ({step.predicted_s / step.measured_s - 1:+.1%}).",
        "Each pipeline rank's step, measured / predicted:\n" + table([("ms", *COLUMNS), *rows]),
    ]
    if unrecorded := [name for name in COLUMNS if ranks[0].times[name].measured_s is None]:
        blocks[-1] += f"\n  The trace records no {' or '.join(unrecorded)}, so idle includes that time on both sides."
    if comparison.stages:
        passes = [
            (f"stage {stage.stage}", stage.pipeline_rank, *(_both(pair, 2) for pair in stage.passes.values()))
            for stage in comparison.stages
        ]
        blocks.append("One micro-batch, measured / predicted:\n" + table([("ms", "rank", *COLUMNS[:2]), *passes]))
    gap_s = largest.measured_s - largest.predicted_s
    verdicts = [
        f"Largest difference: {largest.activity} on pipeline rank {largest.pipeline_rank} "
        f"is {_ms(abs(gap_s))} ms {'longer' if gap_s > 0 else 'shorter'} than predicted."
    ]
    against = {"peers": "than its peers", "stages": "against its prediction than the other stages"}
    verdicts += [
        f"Straggler: {slow.rank} (pipeline rank {slow.pipeline_rank}) "
        f"computes {slow.slowdown - 1:.0%} longer {against[slow.against]}."
        for slow in comparison.stragglers[:MOST_STRAGGLERS_SHOWN]
    ] or ["No rank straggles."]
    if (more := len(comparison.stragglers) - MOST_STRAGGLERS_SHOWN) > 0:
        verdicts.append(f"And {more} more stragglers; --json lists them.")
    return "\n\n".join([*blocks, "\n".join(verdicts)])
