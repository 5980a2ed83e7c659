"""A layer's costs shared out among its operators, for the views that show a step operator by operator."""

from typing import NamedTuple

from simulator.cost.operators import PricedOp
from simulator.cost.recompute import Recomputed, reruns_of, selective
from simulator.cost.table import LayerRun
from simulator.cost.totals import Totals
from simulator.layers.habits import stays_on_device
from simulator.step.estimate import Step


class Entry(NamedTuple):
    """An operator under its layer's recompute option. Bytes are scaled as the estimate's are."""

    priced: PricedOp
    routed: bool
    kept_bytes: int  # on the device, from the forward on
    rebuilt_bytes: int  # recomputed, or fetched from the host, when the layer's backward starts
    temp_bytes: int
    rerun_s: float  # its kernel and exposed traffic, as far as they run again


def entries(step: Step, run: LayerRun) -> list[Entry]:
    layer = step.layer(run)
    modules = step.modules(run)
    memory_scale = step.scenario.constants.memory_scale
    operators = [
        (part, priced)
        for part in layer.kind.parts
        for priced in step.costing.passes.priced_ops(part, step.costing.grid)
    ]
    recomputed = [_alone(priced, layer.totals, modules) for _, priced in operators]
    offloaded_share = step.strategy.activation_offload_share if run.cost.host_bytes else 0
    shard = step.costing.passes.shard(step.costing.grid)
    kept_by_operator = []
    for (_, priced), alone in zip(operators, recomputed, strict=True):
        on_device = 1 if stays_on_device(priced.op, shard) else 1 - offloaded_share
        kept_by_operator.append(on_device * memory_scale * alone.saved_bytes)

    # Beyond that a layer keeps its input, which is what its first operators would have saved.
    unassigned_bytes = run.cost.saved_bytes - sum(kept_by_operator)
    result = []
    for (part, priced), alone, own_bytes in zip(operators, recomputed, kept_by_operator, strict=True):
        whole_bytes = memory_scale * priced.op.saved_bytes
        kept_bytes = max(0, min(own_bytes + unassigned_bytes, whole_bytes))
        unassigned_bytes -= kept_bytes - own_bytes
        entry = Entry(
            priced=priced,
            routed=part.routed,
            kept_bytes=round(kept_bytes),
            rebuilt_bytes=round(whole_bytes - kept_bytes),
            temp_bytes=round(memory_scale * priced.op.temp_bytes),
            rerun_s=alone.rerun_s if part.has_backward else 0,
        )
        result.append(entry)
    # What is still left belongs to no operator, such as autocast's copies of the weights. It is freed last.
    result[0] = result[0]._replace(kept_bytes=result[0].kept_bytes + round(unassigned_bytes))
    return result


def _alone(priced: PricedOp, layer_totals: Totals, modules: tuple[str, ...] | None) -> Recomputed:
    """What recompute would do to a layer that held only this operator, and kept no input."""
    if modules is None:
        is_skipped = priced.op.skipped_in_recompute and layer_totals.skipped_s > 0
        return Recomputed(0 if is_skipped else priced.forward_s, saved_bytes=0)
    reruns = reruns_of([(priced.op, priced.forward_s, priced.kernel.forward_s)])
    return selective(layer_totals._replace(reruns=reruns, saved_bytes=priced.op.saved_bytes, input_bytes=0), modules)
