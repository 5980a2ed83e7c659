"""Keeps a measurement from being shown beside another plan than the one that was measured."""

from collections.abc import Callable, Sequence

from planner import similarity
from planner.inputs.merging import merge, with_model_changes
from planner.inputs.reading import Reading
from planner.plan import Plan
from simulator.errors import InputError
from simulator.soundness import default_split


def drop_outdated_measurement(
    merged: Reading, readings: Sequence[Reading], complete: Callable[[Reading], Plan]
) -> None:
    """`merged` loses its `measured` if the readings after the one that holds it change the plan."""
    last = max(index for index, reading in enumerate(readings) if "measured" in reading.values)
    if last == len(readings) - 1:
        return
    try:
        measured = complete(with_model_changes(merge(readings[: last + 1])))
        asked = complete(merged)
    except InputError:  # the later ones fill its gaps, or the command will refuse them
        return
    is_same_job = measured.framework == asked.framework and similarity.job_distance(measured, asked) == 0
    if not (is_same_job and _identity(measured) == _identity(asked)):
        del merged.values["measured"]
        merged.notes.append("the input's measurement is left out, since later inputs or flags change its plan")


def _identity(plan: Plan) -> similarity.Identity | None:
    strategy = plan.strategy
    if strategy and strategy.layers_per_stage is None:
        layers, _ = default_split(plan.model, strategy.stages)
        strategy = strategy.replace(layers_per_stage=layers)
    return similarity.identity(strategy) if strategy else None
