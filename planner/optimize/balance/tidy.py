"""Makes the solver's answer the one that a person would have written."""

from collections.abc import Sequence

from planner.optimize.balance.balancer import overfull_ranks
from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretches import PLAIN
from simulator.cost.table import Row, Split, Table, stage_runs
from simulator.spec import Model, Strategy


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


def with_split(strategy: Strategy, split: Split, model: Model) -> Strategy:
    """The strategy with the balancer's answer written into it, in its shortest form."""
    sizes = [sum(segments) for segments in split]
    recomputed = [segments[0] for segments in split]

    # A sub-model's layers come first.
    encoder_sizes = []
    encoder_layers_left = model.encoder_layers
    for size in sizes:
        encoder_sizes.append(min(size, encoder_layers_left))
        encoder_layers_left -= encoder_sizes[-1]
    strategy = strategy.replace(
        layers_per_stage=tuple(size - other for size, other in zip(sizes, encoder_sizes, strict=True)),
        encoder_layers_per_stage=tuple(encoder_sizes) if model.encoders else None,
    )

    if recomputed == sizes:
        # No layer is left for the modules, unless the head has MTP layers.
        modules = strategy.recompute_modules if model.mtp_layers else ()
        return strategy.replace(recompute_layers="all", recompute_modules=modules)
    most = max(recomputed)
    if recomputed == [min(most, size) for size in sizes]:
        return strategy.replace(recompute_layers=most)
    return strategy.replace(recompute_layers=tuple(recomputed))
