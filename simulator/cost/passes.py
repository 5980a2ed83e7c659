"""Adds operators up to parts, and parts up to one micro-batch's pass through a layer.

A part's times are plain sums. What is not a sum, such as EP overlap and waiting for the host, is worked out once for
the whole layer. Nothing of that kind crosses a layer's edge, so a stage's time is again the sum of its layers'.
"""

import math
from collections.abc import Hashable
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from simulator.arithmetic import ceil_div
from simulator.cost.grid import DenseGrid, Grid
from simulator.cost.operators import OperatorPricer, PricedOp
from simulator.cost.overlap import ep_hidden_share, exposed_share, with_launches_s
from simulator.cost.recompute import reruns_of
from simulator.cost.sharding import Replicas, State, layer_state
from simulator.cost.totals import CAUSES, MatrixShape, Parameters, Times, Totals, workspace_after
from simulator.hardware.network import Network
from simulator.layers.habits import stays_on_device
from simulator.layers.hook import NO_HOOK
from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.layers.stack import LayerKind, Part, Stack
from simulator.routing import busiest_rank_load, load_spread
from simulator.samples import timed_tokens
from simulator.scenario import Scenario

CAUSE_OF_KERNEL = {
    "matmul": "matmul",
    "measured": "matmul",
    "attention": "attention",
    "scores": "attention",
    "elementwise": "elementwise",
    "permute": "elementwise",
    "counted": "elementwise",
    "traced": "elementwise",
    "scan": "elementwise",
    "loss": "elementwise",
}
CAUSE_OF_GROUP = {"tp": "tp", "etp": "tp", "cp": "cp", "ep": "ep"}
UNSTRAGGLING_GPUS = 8  # kernels' rates are those of one node, so waiting for stragglers starts beyond it
# EP overlap cuts a layer into pieces that the host schedules one by one. On runs that the host bounds it is a loss
# (NVIDIA's notes on DeepSeek-V3 on GB200).
EP_OVERLAP_LAUNCH_FACTOR = 1.15


class EpOverlap(NamedTuple):
    """What overlapping expert traffic does to a layout's layers. The defaults are those of none."""

    paired_share: float = 0.0  # of the passes, which run beside another micro-batch's
    launch_factor: float = 1.0


_NO_OVERLAP = EpOverlap()


def unsized(scenario: Scenario) -> Scenario:
    """The same for all scenarios whose parts cost the same, since they differ only in their batch and their GPU count.

    A part's collectives do depend on whether the whole cluster is one fabric, and a user's formula may read anything.
    """
    if scenario.hook is not NO_HOOK:
        return scenario
    cluster = scenario.cluster
    gpus = min(cluster.gpus, cluster.nvlink_domain + 1)
    return replace(scenario, job=scenario.job.replace(global_batch=1), cluster=cluster.replace(gpus=gpus))


class Passes:
    """One scenario's pricing. It remembers parts and layers, since a search meets each in many layouts."""

    def __init__(self, scenario: Scenario, like: "Passes | None" = None) -> None:
        """`like` is of a scenario that differs only in its constants or its size, and lends its operators."""
        self.scenario = scenario
        self.stack: Stack = like.stack if like else Stack(scenario.model, scenario.job, scenario.hook)
        self._ops: dict[Hashable, list[Op]] = like._ops if like else {}
        self.network = Network(scenario.cluster, scenario.device, scenario.constants)
        self._pricer = OperatorPricer(scenario, self.network)
        # Every synchronous step waits for its slowest device, and a larger cluster has a slower one.
        doublings = math.log2(max(1, scenario.cluster.gpus / UNSTRAGGLING_GPUS))
        self.straggling = 1 + scenario.constants.straggler_share * doublings
        self.ep_exposed_share = exposed_share(scenario.constants.ep_exposed, overlapped=True)
        self.ep_cover_share = min(1, scenario.constants.ep_cover_share)
        self.slowdown = self.straggling * scenario.constants.time_scale
        self._parts: dict[Hashable, Totals] = {}
        self._layers: dict[tuple[LayerKind, Grid, EpOverlap], Totals] = {}
        self._states: dict[tuple[Replicas, Parameters], State] = {}
        self._shards: dict[Grid, Shard] = {}

    def resized(self, scenario: Scenario) -> "Passes":
        """For a scenario with the same `unsized` form. The two share every part and layer that either prices."""
        passes = Passes(scenario, like=self)
        passes._parts = self._parts
        passes._layers = self._layers
        return passes

    def state(self, replicas: Replicas, parameters: Parameters) -> State:
        state = self._states.get((replicas, parameters))
        if state is None:
            state = layer_state(self.scenario, self.network, replicas, parameters)
            self._states[replicas, parameters] = state
        return state

    def with_offloading_of(self, scenario: Scenario) -> "Passes":
        """For a scenario that offloads other activations, which leaves all that is priced here as it is."""
        passes = copy(self)
        passes.scenario = scenario
        passes._shards = {}
        return passes

    def shard(self, grid: Grid) -> Shard:
        shard = self._shards.get(grid)
        if shard is None:
            shard = self._new_shard(grid)
            self._shards[grid] = shard
        return shard

    def _new_shard(self, grid: Grid) -> Shard:
        scenario = self.scenario
        turns_overlap_off = scenario.framework.userbuffers and scenario.model.mla is not None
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
            overlap_tp=grid.dense.overlap_tp and not turns_overlap_off,
            frozen=scenario.model.frozen,
            lora_rank=scenario.job.lora_rank,
        )

    def priced_ops(self, part: Part, grid: Grid) -> list[PricedOp]:
        has_backward = part.has_backward
        ops = self._ops_of(part, grid)
        return [self._pricer.price(op, grid, has_backward=has_backward, routed=part.routed) for op in ops]

    def resident_bytes(self, kind: LayerKind, grid: Grid) -> float:
        """What a layer saves that activation offload leaves on the device."""
        shard = self.shard(grid)
        ops = (op for part in kind.parts for op in self._ops_of(part, grid))
        return sum(op.saved_bytes for op in ops if stays_on_device(op, shard))

    def _ops_of(self, part: Part, grid: Grid) -> list[Op]:
        key = self._part_key(part, grid)
        if key not in self._ops:
            self._ops[key] = self._timed_ops(part, grid)
        return self._ops[key]

    def _timed_ops(self, part: Part, grid: Grid) -> list[Op]:
        """Where samples vary in length, the work is the mean micro-batch's and the bytes are the longest one's."""
        shard = self.shard(grid)
        longest = self.stack.ops(part, shard)
        mean_tokens = timed_tokens(self.scenario.job, shard.micro_batch)
        if mean_tokens == shard.seq_len:
            return longest
        means = self.stack.ops(part, shard._replace(seq_len=mean_tokens))
        mean_by_name = {op.name: op for op in means}
        return [
            mean_by_name.get(op.name, op)._replace(saved_bytes=op.saved_bytes, temp_bytes=op.temp_bytes)
            for op in longest
        ]

    def part(self, part: Part, grid: Grid) -> Totals:
        key = self._part_key(part, grid)
        totals = self._parts.get(key)
        if totals is None:
            totals = self._add_up_part(part, grid)
            self._parts[key] = totals
        return totals

    def _part_key(self, part: Part, grid: Grid) -> Hashable:
        """As little of the grid as the part depends on, so that many layouts share one entry."""
        if self.scenario.hook.name:  # a user's formula may read any of it
            return part, grid
        if part.mixes_tokens:
            return part, grid.dense
        if not part.routed:
            return part, _in_any_cp_mode(grid.dense)
        if self.scenario.job.sample_tokens:  # the padding depends on the micro-batch
            return part, grid
        own_tokens = grid.dense.micro_batch * ceil_div(self.scenario.job.seq_len, grid.dense.cp)
        if grid.dense.sequence_parallel:
            own_tokens = ceil_div(own_tokens, grid.dense.tp)
        return own_tokens, grid.experts.ep, grid.experts.etp

    def _add_up_part(self, part: Part, grid: Grid) -> Totals:
        priced_ops = self.priced_ops(part, grid)
        skew = self.skew(part, grid)
        backward_launch_factor = self.scenario.constants.backward_launch_factor if part.has_backward else 0
        forward, backward = _times_by_cause(priced_ops, backward_launch_factor)

        weight_s = skipped_s = saved_bytes = workspace_bytes = stored = trained = vocabulary = 0.0
        matrices = set()
        for priced in priced_ops:
            op = priced.op
            weight_s += priced.kernel.weight_s
            if op.skipped_in_recompute:
                skipped_s += priced.forward_s
            saved_bytes += op.saved_bytes
            workspace_bytes = workspace_after(workspace_bytes, op.saved_bytes, op.temp_bytes)
            stored += op.parameters
            vocabulary += op.vocabulary_parameters
            trained += min(op.trainable, op.parameters)  # an operator may train weights that it shares
            if matrix := _trained_matrix(op):
                matrices.add(matrix)

        input_bytes = 0
        reruns = []
        if part.has_backward:
            reruns = reruns_of([(priced.op, _rerun_s(priced, skew), priced.kernel.forward_s) for priced in priced_ops])
            input_bytes = self.stack.view(part, self.shard(grid)).carried_bytes
        return Totals(
            forward=_with_imbalance(forward, skew),
            backward=_with_imbalance(backward, skew),
            weight_s=weight_s,
            skipped_s=skipped_s,
            saved_bytes=saved_bytes,
            workspace_bytes=workspace_bytes,
            input_bytes=input_bytes,
            parameters=Parameters.of(stored, trained, routed=part.routed, vocabulary=vocabulary),
            reruns=reruns,
            matrices=frozenset(matrices),
        )

    def skew(self, part: Part, grid: Grid) -> float:
        """The share by which the rank with the most tokens, for which all wait, is slower than the mean rank."""
        moe = self.scenario.model.moe
        if not (part.routed and moe):
            return 0
        spread = load_spread(moe, self.scenario.job, self.scenario.constants)
        return busiest_rank_load(moe, grid.experts.ep, spread) - 1

    def layer(self, kind: LayerKind, grid: Grid) -> Totals:
        key = (kind, grid, self.ep_overlap(grid))
        totals = self._layers.get(key)
        if totals is None:
            totals = self._add_up_layer(kind, grid)
            self._layers[key] = totals
        return totals

    def _add_up_layer(self, kind: LayerKind, grid: Grid) -> Totals:
        parts = [self.part(part, grid) for part in kind.parts]
        weight_s = saved_bytes = workspace_bytes = 0.0
        reruns = []
        for part in parts:
            weight_s += part.weight_s
            saved_bytes += part.saved_bytes
            workspace_bytes = workspace_after(workspace_bytes, part.saved_bytes, part.workspace_bytes)
            reruns += part.reruns
        forward = Times.added([part.forward for part in parts])
        backward = Times.added([part.backward for part in parts])
        sharpness = self.host_sharpness(kind)
        skipped_s = _gain_s(forward, parts[-1].skipped_s, sharpness)
        alone = forward
        overlap = self.ep_overlap(grid)
        forward, backward = self._overlapped(forward, backward, overlap, sharpness)
        unhidden_s = 0.0
        if overlap.paired_share:  # Megatron reruns a layer before its backward meets a forward
            alone_s = with_launches_s(alone.device_s, overlap.launch_factor * alone.host, sharpness)
            unhidden_s = max(0, alone_s - forward.total_s)
        return Totals(
            forward=forward,
            backward=backward,
            weight_s=weight_s,
            skipped_s=skipped_s,
            saved_bytes=saved_bytes,
            workspace_bytes=workspace_bytes,
            input_bytes=min(parts[0].input_bytes, saved_bytes),
            parameters=Parameters.added([part.parameters for part in parts]),
            reruns=reruns,
            matrices=frozenset().union(*(part.matrices for part in parts)),
            unhidden_s=unhidden_s,
        )

    def ep_overlap(self, grid: Grid) -> EpOverlap:
        """The forwards that fill a pipeline and the backwards that drain it have no partner.

        On the mean rank those are pp of the M micro-batches, whatever the number of chunks. And M / pp is the same
        for every pp, as a deeper pipeline leaves fewer replicas to share the batch.
        """
        if not grid.experts.overlap_ep:
            return _NO_OVERLAP
        at_once = grid.dense.micro_batch * self.scenario.cluster.gpus / (grid.dense.tp * grid.dense.cp)
        unpaired_share = min(1, at_once / self.scenario.job.global_batch)
        return EpOverlap(1 - unpaired_share, EP_OVERLAP_LAUNCH_FACTOR)

    def launches_s(self, kind: LayerKind, grid: Grid) -> tuple[float, float]:
        """All the host's work for a layer's forward and for its backward, whether or not the device waits for it."""
        parts = [self.part(part, grid) for part in kind.parts]
        factor = self.ep_overlap(grid).launch_factor
        return factor * sum(part.forward.host for part in parts), factor * sum(part.backward.host for part in parts)

    def host_sharpness(self, kind: LayerKind) -> float:
        """A host that must read the router's token counts cannot run far ahead of its device."""
        constants = self.scenario.constants
        return max(1, constants.synced_host_sharpness if kind.routes else constants.host_sharpness)

    def _overlapped(self, forward: Times, backward: Times, overlap: EpOverlap, sharpness: float) -> list[Times]:
        """Hides expert traffic behind the layer's kernels, and the host's launches behind the device."""
        traffic_s = forward.ep + backward.ep
        cover_s = self.ep_cover_share * (forward.kernels_s + backward.kernels_s)
        hidden_share = ep_hidden_share(traffic_s, cover_s, self.ep_exposed_share, overlap.paired_share)
        passes = []
        for times in (forward, backward):
            hidden_s = hidden_share * times.ep
            device_s = times.device_s - hidden_s
            pass_s = with_launches_s(device_s, overlap.launch_factor * times.host, sharpness)
            passes.append(times._replace(ep=times.ep - hidden_s, host=max(0, pass_s - device_s)))
        return passes


@lru_cache(maxsize=4096)
def _in_any_cp_mode(dense: DenseGrid) -> DenseGrid:
    return dense._replace(cp_mode="")


def _times_by_cause(priced_ops: list[PricedOp], backward_launch_factor: float) -> tuple[Times, Times]:
    forward = dict.fromkeys(CAUSES, 0.0)
    backward = dict.fromkeys(CAUSES, 0.0)
    for priced in priced_ops:
        cause = CAUSE_OF_KERNEL[priced.op.kernel]
        forward_s, backward_s, weight_s = priced.kernel
        forward[cause] += forward_s
        backward[cause] += backward_s + weight_s
        for transfer in priced.forward_comm:
            forward[CAUSE_OF_GROUP[transfer.collective.group]] += transfer.exposed_s
        for transfer in priced.backward_comm:
            backward[CAUSE_OF_GROUP[transfer.collective.group]] += transfer.exposed_s
        forward["host"] += priced.launch_s
    backward["host"] = backward_launch_factor * forward["host"]
    return Times._make(forward.values()), Times._make(backward.values())


def _with_imbalance(times: Times, skew: float) -> Times:
    """The busiest rank's kernels and traffic all grow with its tokens. Its launches do not.

    The exchange's growth stays with the exchange, which EP overlap can hide.
    """
    if not skew:
        return times
    return times._replace(ep=(1 + skew) * times.ep, imbalance=skew * (times.kernels_s + times.tp))


def _gain_s(times: Times, spared_s: float, sharpness: float) -> float:
    """What a pass gains by so much less work on the device. One that waits for its host gains little."""
    if not spared_s:
        return 0.0
    whole_s = with_launches_s(times.device_s, times.host, sharpness)
    return whole_s - with_launches_s(times.device_s - spared_s, times.host, sharpness)


def _rerun_s(priced: PricedOp, skew: float) -> float:
    """The operator's forward when it runs again alone, with no long kernel of another to hide its launch."""
    return max(priced.forward_s * (1 + skew), priced.launch_s)


def _trained_matrix(op: Op) -> MatrixShape | None:
    """The shape of a matmul's own weight, if all of it gets a gradient."""
    if op.kernel != "matmul" or not op.parameters:
        return None
    _, outputs, inputs, _ = op.shape
    return (outputs, inputs) if op.trainable >= outputs * inputs else None
