"""A dry run beside the estimate, as text."""

from collections.abc import Sequence

from planner.report.terminal import table
from planner.report.words import printable
from planner.trials.verify import TracedRank, Verification
from simulator.spec import GIB

MOST_ALIVE_SHOWN = 8


def _row(name: str, traced_gib: float, estimated_gib: float) -> Sequence[object]:
    return name, f"{traced_gib:.1f}", f"{estimated_gib:.1f}", f"{estimated_gib / traced_gib - 1:+.1%}"


def _alive_lines(rank: TracedRank) -> str:
    shown = rank.alive[:MOST_ALIVE_SHOWN]
    rows: list[Sequence[object]] = [("GiB", "tensors", "made in", "by", "each")]
    rows += [(f"{group.size_bytes / GIB:.2f}", group.count, group.phase, group.origin, group.shape) for group in shown]
    rest_gib = rank.peak_allocated_gib - sum(group.size_bytes for group in shown) / GIB
    rows.append((f"{rest_gib:.2f}", "", "", "all the rest", ""))
    return f"Alive at rank {rank.rank}'s peak, in the {rank.peak_phase} phase:\n{table(rows, left=(2, 3, 4))}"


def verification_text(result: Verification) -> str:
    traced = result.traced
    predicted = result.plan.predicted
    assert predicted is not None
    rows = [
        ("GiB", "traced", "estimated", "error"),
        _row("allocated", traced.peak_allocated_gib, predicted.peak_allocated_gib),
        _row("reserved", traced.peak_reserved_gib, predicted.peak_reserved_gib),
    ]
    if len(predicted.memory_by_rank) > 1:
        for rank in traced.ranks:
            estimated_gib = predicted.memory_by_rank[rank.rank].allocated_gib
            rows.append(_row(f"allocated on rank {rank.rank}", rank.peak_allocated_gib, estimated_gib))
    verdict = "fits" if traced.fits else "does not fit"
    blocks = [
        f"In a dry run the plan {verdict} in {predicted.capacity_gib:.1f} GiB{printable(result.plan.doubt())}.",
        table(rows),
        _alive_lines(max(traced.ranks, key=lambda rank: rank.peak_allocated_gib)),
    ]
    if traced.stand_ins:
        blocks.append(f"Stand-ins were used for: {'; '.join(traced.stand_ins)}.")
    return "\n\n".join(blocks)
