"""Adds operators up to parts, and parts up to one micro-batch's pass through a layer.

A part's times are plain sums. What is not a sum, such as EP overlap and waiting for the host, is worked out once for
the whole layer. Nothing of that kind crosses a layer's edge, so a stage's time is again the sum of its layers'.
"""

import math
from collections.abc import Hashable

from simulator.arithmetic import ceil_div
from simulator.cost.grid import Grid
from simulator.cost.operators import OperatorPricer, PricedOp
from simulator.cost.overlap import exposed_s, exposed_share, with_launches_s
from simulator.cost.recompute import merged, reruns_of
from simulator.cost.totals import CAUSES, MatrixShape, Parameters, Times, Totals, workspace_after
from simulator.hardware.network import Network
from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.layers.stack import LayerKind, Part, Stack
from simulator.scenario import Scenario

CAUSE_OF_KERNEL = {
    "matmul": "matmul",
    "measured": "matmul",
    "attention": "attention",
    "scores": "attention",
    "elementwise": "elementwise",
    "permute": "elementwise",
    "loss": "elementwise",
}
CAUSE_OF_GROUP = {"tp": "tp", "etp": "tp", "cp": "cp", "ep": "ep"}
UNSTRAGGLING_GPUS = 8  # kernels' rates are those of one node, so waiting for stragglers starts beyond it
REFERENCE_EXPERTS = 128  # the count at which `routing_imbalance` is stated


class Passes:
    """One scenario's pricing. It remembers parts and layers, since a search meets each in many layouts."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.stack = Stack(scenario.model, scenario.job, scenario.hook)
        self.network = Network(scenario.cluster, scenario.device, scenario.constants)
        self._pricer = OperatorPricer(scenario, self.network)
        # Every synchronous step waits for its slowest device, and a larger cluster has a slower one.
        doublings = math.log2(max(1, scenario.cluster.gpus / UNSTRAGGLING_GPUS))
        self.straggling = 1 + scenario.constants.straggler_share * doublings
        self.slowdown = self.straggling * scenario.constants.time_scale
        self._parts: dict[Hashable, Totals] = {}
        self._layers: dict[tuple[LayerKind, Grid], Totals] = {}

    def shard(self, grid: Grid) -> Shard:
        scenario = self.scenario
        return Shard(
            model=scenario.model,
            job=scenario.job,
            framework=scenario.framework,
            seq_len=scenario.job.seq_len,
            micro_batch=grid.dense.micro_batch,
            tp=grid.dense.tp,
            cp=grid.dense.cp,
            ep=grid.experts.ep,
            etp=grid.experts.etp,
            sequence_parallel=grid.dense.sequence_parallel,
            cp_mode=grid.dense.cp_mode,
            overlap_tp=grid.dense.overlap_tp,
            frozen=scenario.model.frozen,
            lora_rank=scenario.job.lora_rank,
        )

    def priced_ops(self, part: Part, grid: Grid) -> list[PricedOp]:
        ops = self.stack.ops(part, self.shard(grid))
        return [self._pricer.price(op, grid, has_backward=part.has_backward) for op in ops]

    def part(self, part: Part, grid: Grid) -> Totals:
        key = self._part_key(part, grid)
        if key not in self._parts:
            self._parts[key] = self._add_up_part(part, grid)
        return self._parts[key]

    def _part_key(self, part: Part, grid: Grid) -> Hashable:
        """As little of the grid as the part depends on, so that many layouts share one entry."""
        if self.scenario.hook.name:  # a user's formula may read any of it
            return part, grid
        if not part.routed:
            return part, grid.dense
        own_tokens = grid.dense.micro_batch * ceil_div(self.scenario.job.seq_len, grid.dense.cp)
        if grid.dense.sequence_parallel:
            own_tokens = ceil_div(own_tokens, grid.dense.tp)
        return own_tokens, grid.experts.ep, grid.experts.etp

    def _add_up_part(self, part: Part, grid: Grid) -> Totals:
        priced_ops = self.priced_ops(part, grid)
        skew = self.skew(part, grid)
        forward, backward = _times_by_cause(priced_ops, has_backward=part.has_backward)

        weight_s = saved_bytes = workspace_bytes = stored = trained = 0.0
        reruns = []
        matrices = set()
        for priced in priced_ops:
            op = priced.op
            weight_s += priced.kernel.weight_s
            saved_bytes += op.saved_bytes
            workspace_bytes = workspace_after(workspace_bytes, op.saved_bytes, op.temp_bytes)
            stored += op.parameters
            trained += min(op.trainable, op.parameters)  # an operator may train weights that it shares
            if matrix := _trained_matrix(op):
                matrices.add(matrix)
            if part.has_backward:
                reruns += reruns_of(op, _rerun_s(priced, skew), priced.kernel.forward_s)

        input_bytes = 0
        if part.has_backward:
            input_bytes = self.stack.view(part, self.shard(grid)).carried_bytes
        return Totals(
            forward=_with_imbalance(forward, skew),
            backward=_with_imbalance(backward, skew),
            weight_s=weight_s,
            saved_bytes=saved_bytes,
            workspace_bytes=workspace_bytes,
            input_bytes=input_bytes,
            parameters=Parameters.of(stored, trained, routed=part.routed),
            reruns=merged(reruns),
            matrices=frozenset(matrices),
        )

    def skew(self, part: Part, grid: Grid) -> float:
        """The share by which the rank with the most tokens, for which all wait, is slower than the mean rank."""
        moe = self.scenario.model.moe
        if not (part.routed and moe and self.scenario.job.moe_routing == "dropless"):
            return 0
        many_experts = 2 * moe.experts / (moe.experts + REFERENCE_EXPERTS)  # many small ones are the least even
        many_ranks = 1 - 1 / grid.experts.ep
        return self.scenario.constants.routing_imbalance * many_experts * many_ranks

    def layer(self, kind: LayerKind, grid: Grid) -> Totals:
        totals = self._layers.get((kind, grid))
        if totals is None:
            totals = self._add_up_layer([self.part(part, grid) for part in kind.parts], grid)
            self._layers[kind, grid] = totals
        return totals

    def _add_up_layer(self, parts: list[Totals], grid: Grid) -> Totals:
        weight_s = saved_bytes = workspace_bytes = 0.0
        reruns = []
        for part in parts:
            weight_s += part.weight_s
            saved_bytes += part.saved_bytes
            workspace_bytes = workspace_after(workspace_bytes, part.saved_bytes, part.workspace_bytes)
            reruns += part.reruns
        return Totals(
            forward=self._overlapped(Times.added([part.forward for part in parts]), grid),
            backward=self._overlapped(Times.added([part.backward for part in parts]), grid),
            weight_s=weight_s,
            saved_bytes=saved_bytes,
            workspace_bytes=workspace_bytes,
            input_bytes=min(parts[0].input_bytes, saved_bytes),
            parameters=Parameters.added([part.parameters for part in parts]),
            reruns=reruns,
            matrices=frozenset().union(*(part.matrices for part in parts)),
        )

    def ep_exposed_share(self, *, overlap_ep: bool) -> float:
        return exposed_share(self.scenario.constants.ep_exposed, overlapped=overlap_ep)

    def _overlapped(self, times: Times, grid: Grid) -> Times:
        """Hides expert traffic behind the layer's kernels, and the host's launches behind the device."""
        if grid.experts.overlap_ep:
            times = times._replace(ep=exposed_s(times.ep, times.kernels_s, self.ep_exposed_share(overlap_ep=True)))
        device_s = times.device_s
        return times._replace(host=with_launches_s(device_s, times.host) - device_s)


def _times_by_cause(priced_ops: list[PricedOp], *, has_backward: bool) -> tuple[Times, Times]:
    forward = dict.fromkeys(CAUSES, 0.0)
    backward = dict.fromkeys(CAUSES, 0.0)
    for priced in priced_ops:
        cause = CAUSE_OF_KERNEL[priced.op.kernel]
        forward[cause] += priced.kernel.forward_s
        backward[cause] += priced.kernel.backward_s + priced.kernel.weight_s
        for transfer in priced.forward_comm:
            forward[CAUSE_OF_GROUP[transfer.collective.group]] += transfer.exposed_s
        for transfer in priced.backward_comm:
            backward[CAUSE_OF_GROUP[transfer.collective.group]] += transfer.exposed_s
        forward["host"] += priced.launch_s
    if has_backward:
        backward["host"] = forward["host"]
    return Times(**forward), Times(**backward)


def _with_imbalance(times: Times, skew: float) -> Times:
    """The busiest rank's kernels and traffic all grow with its tokens. Its launches do not."""
    if not skew:
        return times
    return times._replace(imbalance=skew * (times.kernels_s + times.tp + times.cp + times.ep))


def _rerun_s(priced: PricedOp, skew: float) -> float:
    """The operator's forward when it runs again alone, with no long kernel of another to hide its launch."""
    device_s = priced.kernel.forward_s
    for transfer in priced.forward_comm:
        device_s += transfer.exposed_s
    return max(device_s * (1 + skew), priced.launch_s)


def _trained_matrix(op: Op) -> MatrixShape | None:
    """The shape of a matmul's own weight, if all of it gets a gradient."""
    if op.kernel != "matmul" or not op.parameters:
        return None
    _, outputs, inputs, _ = op.shape
    return (outputs, inputs) if op.trainable >= outputs * inputs else None
