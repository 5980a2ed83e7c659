"""Makes the solver's answer the one that a person would have written."""

from collections.abc import Sequence

from planner.optimize.balance.balancer import overfull_ranks
from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretches import PLAIN
from simulator.cost.table import Row, Split, Table, stage_runs


def without_idle_recompute(table: Table, limits_bytes: Sequence[float], rules: SplitRules, split: Split) -> Split:
    """Recompute off the critical path is free to the solver. This keeps only what memory needs."""
    if rules.ranks_recompute_alike or rules.recompute_counts is not None:
        return split
    options = len(split[0])
    if len(table.rows) > 1 and options > 2:
        return split  # moving a boundary would shift the later options onto other kinds of layer, which may lack them
    for group in rules.recompute_groups(table.shape):
        for option in range(options - 1):
            if any(_is_faster_than_plain(row, option) for row in table.rows):
                continue
            while any(split[stage][option] for stage in group):
                lighter = _with_one_layer_less(split, group, option)
                if overfull_ranks(table, limits_bytes, stage_runs(table, lighter)):
                    break
                split = lighter
    return split


def _is_faster_than_plain(row: Row, option: int) -> bool:
    """As when recompute spares a copy to the host."""
    cost = row.options[option]
    plain = row.under(PLAIN)
    return cost is not None and (cost.forward_s < plain.forward_s or cost.backward_s < plain.backward_s)


def _with_one_layer_less(split: Split, group: list[int], option: int) -> Split:
    """Lowers a group's shared count by one: each stage that reaches the count has one more plain layer."""
    count = max(split[stage][option] for stage in group)
    lighter = [list(segments) for segments in split]
    for stage in group:
        if lighter[stage][option] == count:
            lighter[stage][option] -= 1
            lighter[stage][PLAIN] += 1
    return tuple(map(tuple, lighter))
