"""Makes the memory verdict agree with what happened.

A robust fit discounts a lone run that is far from its prediction. But a user who saw a plan run out of memory must not
be offered it again, so the line between fitting and not is then moved as little as gets the most verdicts right.
"""

from collections.abc import Sequence
from typing import NamedTuple

from planner.evidence.observations import FINISHED_WEIGHT, VERDICT_CLEARANCE
from simulator.spec import Constants
from simulator.step.prediction import Prediction

MOST_UNEXPLAINED = 0.4  # of the memory. A run further from its verdict than this had another cause.
MOST_OVERHEAD_CUT = 0.5
UNSAFE_FINISHED_WEIGHT = 0.25  # calling a good plan unsafe costs a little speed; the reverse costs a job


class Verdict(NamedTuple):
    oom: bool
    predicted: Prediction


class _Line(NamedTuple):
    """A setting above `at` turns a run's verdict to the worse."""

    at: float
    oom: bool
    weight: float


def verdict_factors(verdicts: Sequence[Verdict], constants: Constants) -> dict[str, float]:
    """One setting runs through three ranges: GiB added to the context, overheads cut, and from -1 down, tensors cut."""
    lines = []
    for oom, predicted in verdicts:
        worst = max(predicted.memory_by_rank, key=lambda rank: rank.needed_gib)
        spare_gib = predicted.capacity_gib * VERDICT_CLEARANCE ** (1 if oom else -1) - worst.needed_gib
        cut_gib = MOST_OVERHEAD_CUT * (worst.needed_gib - worst.allocated_gib)
        if spare_gib >= 0:
            at = spare_gib
        else:
            at = max(spare_gib / cut_gib, -1) + min(0, spare_gib + cut_gib) / worst.allocated_gib
        if (spare_gib if oom else -spare_gib) <= MOST_UNEXPLAINED * predicted.capacity_gib:
            lines.append(_Line(at, oom, 1 if oom else FINISHED_WEIGHT))
    setting = _best_setting(lines)
    if setting >= 0:
        return {"context_gib": 1 + setting / constants.context_gib}
    overheads = dict.fromkeys(
        ("fragmentation", "context_gib", "communicator_gib"), 1 + MOST_OVERHEAD_CUT * max(setting, -1)
    )
    return overheads | {"memory_scale": min(1, 2 + setting)}


def margin_factor(verdicts: Sequence[Verdict], constants: Constants) -> float:
    """Where other runs keep a failed one fitting, it must at least fall inside the margin."""
    lines = []
    for oom, predicted in verdicts:
        limit_gib = predicted.capacity_gib * (VERDICT_CLEARANCE if oom else 1)
        at = min((limit_gib - r.needed_gib - r.margin_gib) / r.allocated_gib for r in predicted.memory_by_rank)
        if 0 < at <= MOST_UNEXPLAINED:
            lines.append(_Line(at, oom, 1 if oom else UNSAFE_FINISHED_WEIGHT))
    return 1 + _best_setting(lines) / constants.margin_share


def _best_setting(lines: list[_Line]) -> float:
    def wrong(setting: float) -> float:
        return sum(line.weight for line in lines if (setting < line.at if line.oom else setting > line.at))

    candidates = [0, *(line.at for line in lines if (line.at > 0) == line.oom)]
    return min(candidates, key=lambda setting: (wrong(setting), abs(setting)))
