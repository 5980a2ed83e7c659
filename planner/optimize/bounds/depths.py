"""A lower bound for all the interleaved layouts of one family at once, whatever their chunks a rank.

Where memory is short, most of a family's layouts fail for it, or must recompute far more than the family's bound knows.
This is the bound of `ranks.py` with one more axis, for vpp, so that a family costs little more than one layout does.
To keep it small, a rank's layers count as the cheapest kind, and the waits are left out but for the filling.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretches import Array, Indices
from planner.optimize.bounds.choices import RecomputeChoices, choices_of
from planner.optimize.bounds.geometry import Geometry, geometry, opening_layers, usual_width, warm_up_shape
from planner.optimize.bounds.paired import mean_hop_wait_s
from planner.optimize.bounds.ranks import least_activation_bytes, least_recomputed, room_for_layers_bytes
from simulator.cost.table import Table
from simulator.schedules import Shape


def depth_bounds_s(
    table: Table,
    module_costs: Array,
    counts: Sequence[Sequence[int]],
    limits_bytes: Array,
    rules: SplitRules,
    vpps: Sequence[int],
) -> list[float]:
    """For each vpp, the pipeline's time without its tail. All ranks must share one count of recomputed layers.

    `table` is that of the layout with the fewest chunks. The other arguments are those of `layout_bounds`.
    """
    skipped = opening_layers(table.layers)
    layers = len(table.layers) - skipped
    kinds = sorted(set(table.layers[skipped:]))
    counted = table._replace(rows=tuple(table.rows[kind] for kind in kinds))
    whole = choices_of(table, module_costs, counts)
    choices = _as_one_kind(choices_of(counted, module_costs[:, [*kinds, -1]], counts) if skipped else whole)
    model_s = (whole.layer_s @ np.bincount(table.layers))[:, None, None] + whole.head_s  # without reruns
    all_rerun_s = model_s + len(table.layers) * whole.rerun_s
    kept = _undominated(choices, model_s, np.where(whole.full_layers > 0, all_rerun_s, 0))
    choices = RecomputeChoices._make([field.take(kept, axis=0) for field in choices])
    size_rules = rules._replace(recompute_counts=None)
    stacked = _stacked_geometry(warm_up_shape(table.shape), tuple(vpps), len(table.layers), size_rules, skipped)

    # By vpp, choice, rank and layers held.
    layer_s = choices.layer_s[:, :, None]
    chunks = np.array(vpps)[:, None, None, None]
    starts_s = 2 * chunks * table.pass_s  # fewer layers in a chunk hide no more of its start
    recomputed = least_recomputed(chunks, choices, stacked)
    recomputed = np.maximum(recomputed - stacked.most_skipped, 0)
    load_s = stacked.layers * layer_s + recomputed * choices.rerun_s + stacked.has_head * choices.head_s
    wait_s = stacked.earlier_layers * layer_s
    step_s = table.shape.micro_batches * (load_s + (starts_s + stacked.impossible_s)) + wait_s
    static_bytes = stacked.layers * min(row.static_bytes for row in counted.rows)
    needed_bytes = least_activation_bytes(choices, rules, stacked) + static_bytes
    overfull = needed_bytes > room_for_layers_bytes(table, choices, limits_bytes, stacked)
    fewest_layers = stacked.fewest_layers[..., None]
    step_s[overfull & (stacked.layers >= fewest_layers)] = np.inf

    # As in `least_maximum`. The last column stands for any number of layers beyond it.
    prices_s = step_s[..., 1:].reshape(len(vpps), len(layer_s), -1)
    shared_out_s = np.minimum(np.partition(prices_s, layers - 1)[..., layers - 1], step_s[..., -1].min(axis=-1))
    with_fewest_s = np.take_along_axis(step_s, fewest_layers, axis=-1).max(axis=(-2, -1))

    # As in `mean_rank_bound_s`, with each kind at its own cost.
    reruns_s = len(table.layers) * np.minimum(choices.full_layers / stacked.largest_chunk, 1) * whole.rerun_s[kept]
    mean_load_s = (model_s[kept] + reruns_s) / table.shape.pp + starts_s
    mean_s = (table.shape.micro_batches * mean_load_s + wait_s).mean(axis=(-2, -1))
    mean_s += _hop_waits_s(table.shape, tuple(vpps), table.hops_s)
    bounds_s: list[float] = np.maximum(np.maximum(shared_out_s, with_fewest_s), mean_s).min(axis=1).tolist()
    return bounds_s


def _as_one_kind(choices: RecomputeChoices) -> RecomputeChoices:
    return choices._replace(
        layer_s=choices.layer_s.min(axis=1, keepdims=True),
        plain_saved_bytes=choices.plain_saved_bytes.min(axis=1, keepdims=True),
    )


def _undominated(choices: RecomputeChoices, *more_figures: Array) -> Indices:
    """The choices that no other with the same count beats in all its times and bytes, and one of those that tie.

    Only the least bound of all choices is asked for. Every figure is taken in the form in which it adds to the bound.
    """
    layer_s = choices.layer_s[:, :, None]
    figures = [
        *more_figures,
        choices.full_layers,
        -choices.full_layers,
        layer_s,
        np.where(choices.full_layers > 0, layer_s + choices.rerun_s, 0),
        choices.plain_saved_bytes[:, :, None],
        choices.least_saved_bytes,
        choices.plain_saved_bytes[:, :, None] + choices.least_workspace_bytes,
        np.where(choices.full_layers > 0, choices.least_workspace_bytes, 0),
        choices.least_peak_bytes,
        choices.head_s,
        choices.head_saved_bytes,
        choices.head_saved_bytes + choices.head_workspace_bytes,
    ]
    by_choice = np.array(figures)[..., 0]
    is_as_good = (by_choice <= by_choice.transpose(0, 2, 1)).all(axis=0)  # by choice, and by the one that it matches
    places = np.arange(len(layer_s))
    is_earlier = places[:, None] < places
    is_beaten = np.any(is_as_good & (is_earlier | ~is_as_good.T), axis=0)
    return np.flatnonzero(~is_beaten)


@lru_cache(maxsize=256)
def _hop_waits_s(shape: Shape, vpps: tuple[int, ...], hops_s: tuple[float, ...]) -> Array:
    """By vpp, with an axis for the choices."""
    return np.array([[mean_hop_wait_s(shape._replace(vpp=vpp), hops_s)] for vpp in vpps])


@lru_cache(maxsize=256)
def _stacked_geometry(shape: Shape, vpps: tuple[int, ...], layers: int, rules: SplitRules, skipped: int) -> Geometry:
    """Each field that differs by vpp gets two axes in front: vpp, and one for the choices."""
    width = usual_width(layers - skipped, shape.pp)
    each = [geometry(shape._replace(vpp=vpp), (0,) * layers, rules, width, skipped) for vpp in vpps]
    alike = ("layers", "kind_counts", "kind_in_flight", "most_by_kind", "ranks", "has_embedding", "has_head")
    stacked: dict[str, Any] = {}
    for name in set(Geometry._fields) - set(alike):
        values = np.array([getattr(one, name) for one in each])
        stacked[name] = values[:, None, None, None] if values.ndim == 1 else values[:, None]
    return each[0]._replace(**stacked)
