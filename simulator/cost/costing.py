"""Builds the balancer's table for one layout, from its layers' passes and their sharding."""

from functools import lru_cache
from typing import NamedTuple

from simulator.cost.passes import HOST, Grid, Passes, Totals, exposed, selective
from simulator.cost.sharding import Replicas, State, layer_state
from simulator.cost.table import Pass, Row, Split, Table
from simulator.layers import ends
from simulator.layers.shard import WORD
from simulator.layers.stack import LayerKind
from simulator.schedules import SCHEDULES, Shape, stages_by_rank
from simulator.spec import GIB, Strategy

FULL, PLAIN = range(2)  # the options of a row: the whole layer recomputed, or only the strategy's modules
LIBRARY_WORKSPACE_BYTES = 0.06 * GIB  # cuBLAS and cuDNN; inferred from Megatron's allocated memory on B200


class Layer(NamedTuple):
    """A layer kind on one rank: all that its row is made from."""

    kind: LayerKind
    totals: Totals
    state: State


class Costing:
    """A layout up to its vpp and recompute, which a search varies last."""

    def __init__(self, passes: Passes, grid: Grid, replicas: Replicas, *, overlap_dp: bool, schedule: str) -> None:
        self.passes, self.grid, self.replicas, self.overlap_dp = passes, grid, replicas, overlap_dp
        self._scenario = passes.scenario
        self._ends_meet = replicas.pp == 1 or SCHEDULES[schedule].folded
        stalls = grid.cp > 1 and grid.cp_mode == "ring" and replicas.pp > 1 and SCHEDULES[schedule].chunks == 1
        # What waiting for other ranks does to a pass.
        self.straggling = passes.straggling * (1 + stalls * passes.scenario.constants.ring_stall_share)
        self._costs: dict[tuple[int, tuple[str, ...] | None], Pass] = {}
        self.body = [self._stalled(self._layer(kind)) for kind in passes.stack.kinds]
        self.first = self._layer(passes.stack.first)
        self.last = self._last_layer()

    @classmethod
    def of(cls, passes: Passes, s: Strategy) -> "Costing":
        replicas = Replicas(s.tp, s.ep * s.etp, s.pp, s.zero, s.zero_group)
        return cls(passes, Grid.of(s), replicas, overlap_dp=s.overlap_dp, schedule=s.schedule)

    def _layer(self, kind: LayerKind, extra_parameters: float = 0) -> Layer:
        totals = self.passes.layer(kind, self.grid)
        if extra_parameters:
            dense, trained, *routed = totals.parameters
            trains = not (self._scenario.model.frozen or self._scenario.job.lora_rank)
            totals = totals._replace(
                parameters=[dense + extra_parameters, trained + extra_parameters * trains, *routed]
            )
        return Layer(kind, totals, layer_state(self._scenario, self.passes.network, self.replicas, totals.parameters))

    def _stalled(self, layer: Layer) -> Layer:
        """The floor under a layer's time in a framework with `pipeline_stalls_tp`. It counts as the host's."""
        scenario, totals = self._scenario, layer.totals
        remote = self.replicas.pp > 1 and scenario.cluster.gpus > scenario.cluster.nvlink_domain
        if not (scenario.framework.pipeline_stalls_tp and remote and self.grid.tp > 1):
            return layer
        floor_s = scenario.constants.tp_stall_s * (self.grid.tp + 1)
        forward_s, backward_s = list(totals.forward_s), list(totals.backward_s)
        for times, share in ((forward_s, 1 / 3), (backward_s, 2 / 3 * any(backward_s))):
            times[HOST] += max(0, share * floor_s - sum(times))
        return layer._replace(totals=totals._replace(forward_s=forward_s, backward_s=backward_s))

    def _vocab_weights(self) -> int:
        return ends.padded_vocab(self.passes.shard(self.grid)) // self.grid.tp * self._scenario.model.hidden

    def _last_layer(self) -> Layer:
        """A tied head on the first rank needs no weights of its own. MTP on another rank needs an embedding."""
        model = self._scenario.model
        copies = -model.tied_embeddings if self._ends_meet else int(model.mtp_layers > 0 and not model.tied_embeddings)
        return self._layer(self.passes.stack.last, copies * self._vocab_weights())

    def cost(self, layer: Layer, modules: tuple[str, ...] | None) -> Pass:
        """Under selective recompute of `modules`, or under full recompute if that is None."""
        if layer is self.last and not self._scenario.model.mtp_layers:
            modules = ()  # they apply to layers, and the head has none
        if (known := self._costs.get((id(layer), modules))) is None:
            known = self._costs[id(layer), modules] = self._price(layer, modules)
        return known

    def _price(self, layer: Layer, modules: tuple[str, ...] | None) -> Pass:
        totals, state = layer.totals, layer.state
        forward_s, backward_s = sum(totals.forward_s), sum(totals.backward_s)
        if modules is None:
            rerun_s, saved = forward_s if backward_s else 0, totals.input_bytes
        else:
            rerun_s, saved = selective(totals, modules)
        if state.gather_s or state.scatter_s:
            forward_s += self._hide(state.gather_s, forward_s, each_pass=True)
            traffic_s = state.gather_s + state.scatter_s if backward_s else 0
            backward_s += self._hide(traffic_s, backward_s + rerun_s, each_pass=True)
            forward_s, backward_s = forward_s + state.copy_s / 3, backward_s + 2 * state.copy_s / 3 * bool(backward_s)
        workspace = totals.saved_bytes - saved + totals.workspace_bytes
        on_host = (
            saved if self._scenario.job.activation_offload and layer is not self.first and layer is not self.last else 0
        )
        if on_host:
            copy_s = on_host / (1e9 * self._scenario.device.host_gb_per_s)
            forward_s, backward_s = max(forward_s, copy_s), max(backward_s, copy_s - rerun_s)
        slow, scale = self.straggling * self._scenario.constants.time_scale, self._scenario.constants.memory_scale
        # Offloaded bytes come back for the backward, and the next layer's are fetched meanwhile.
        memory = scale * (saved - on_host), scale * (workspace + 2 * on_host)
        return Pass(slow * forward_s, slow * (backward_s + rerun_s), *memory, slow * totals.weight_s, on_host)

    def _hide(self, traffic_s: float, compute_s: float, *, each_pass: bool = False) -> float:
        if not self.overlap_dp:
            return traffic_s
        constants = self._scenario.constants
        return exposed(traffic_s, compute_s, constants.fsdp_exposed if each_pass else constants.dp_exposed)

    def tail(self, layer: Layer, vpp: int) -> tuple[float, float]:
        """The layer's exposed gradient and weight traffic, and its optimizer step."""
        state, totals = layer.state, layer.totals
        sync_s = 0.0
        # Only the last micro-batch hides traffic. With interleaving, all chunks but one have a whole group behind them.
        for share, micro_batches in ((1 / vpp, 1), (1 - 1 / vpp, self.replicas.pp)):
            if share:
                sync_s += share * self._hide(state.reduce_s, micro_batches * sum(totals.backward_s))
                sync_s += share * self._hide(state.broadcast_s, micro_batches * sum(totals.forward_s))
        return self.passes.slowdown * sync_s, self.passes.slowdown * state.optimizer_s

    def row(self, layer: Layer, vpp: int, options: tuple[Pass, ...]) -> Row:
        scale, static = self._scenario.constants.memory_scale, layer.state.static_bytes
        if layer is self.last:
            static += self._placeholder_bytes(layer.totals.matrices - self._body_matrices())
        return Row(
            layer.kind.name, options, scale * static, scale * layer.state.update_bytes, sum(self.tail(layer, vpp))
        )

    def _body_matrices(self) -> frozenset[tuple[int, int]]:
        return frozenset().union(*(layer.totals.matrices for layer in self.body))

    def _placeholder_bytes(self, matrices: frozenset[tuple[int, int]]) -> float:
        return WORD * sum(a * b for a, b in matrices) if self._scenario.framework.placeholder_gradients else 0

    def buffer_bytes(self) -> float:
        """What every rank holds beside its layers."""
        states = [layer.state for layer in (*self.body, self.first, self.last)]
        # ZeRO-3 holds the running layer and the prefetched one; a gradient waits while the next is computed.
        sharded = 2 * max(state.gathered_bytes for state in states) + 2 * max(state.scattered_bytes for state in states)
        total = LIBRARY_WORKSPACE_BYTES + sharded + self._placeholder_bytes(self._body_matrices())
        return self._scenario.constants.memory_scale * total

    def table(self, shape: Shape, modules: tuple[str, ...]) -> Table:
        constants, slow = self._scenario.constants, self.passes.slowdown
        rows = tuple(
            self.row(layer, shape.vpp, (self.cost(layer, None), self.cost(layer, modules))) for layer in self.body
        )
        first = self.row(self.first, shape.vpp, (self.cost(self.first, ()),))
        last = self.row(self.last, shape.vpp, (self.cost(self.last, modules),))
        layers, fixed_s = self.passes.stack.layers, slow * (constants.step_s + self._tied_sync_s())
        return Table(
            shape, rows, layers, first, last, self._hops_s(shape), slow * constants.pass_s, fixed_s, self.buffer_bytes()
        )

    def _tied_sync_s(self) -> float:
        """The two ends of the pipeline add up their gradients of a shared embedding."""
        model, job, cluster = self._scenario.model, self._scenario.job, self._scenario.cluster
        if self._ends_meet or model.frozen or job.lora_rank or not (model.tied_embeddings or model.mtp_layers):
            return 0
        size = self._vocab_weights() * (4 if job.grad_dtype == "fp32" else 2)
        return self.passes.network.send_s(size, remote=cluster.gpus > cluster.nvlink_domain)

    def hop_bytes(self) -> float:
        """What one rank sends to the next stage for a micro-batch."""
        shard = self.passes.shard(self.grid)
        splits = self._scenario.framework.splits_pipeline_traffic and not shard.sequence_parallel
        # A decoder also passes on the encoder's output.
        tensors = 2 if any("cross" in kind for kind in shard.model.layer_pattern) else 1
        return tensors * shard.hidden_bytes / (shard.tp if splits else 1)

    def _hops_s(self, shape: Shape) -> tuple[float, ...]:
        cluster, size = self._scenario.cluster, self.hop_bytes()
        near, far = (self.passes.slowdown * self.passes.network.send_s(size, remote=remote) for remote in (False, True))
        times = (0, near, far)
        return tuple([times[reach] for reach in _hop_reaches(*shape[:3], cluster.gpus, cluster.nvlink_domain)])


@lru_cache(maxsize=1024)
def _hop_reaches(schedule: str, pp: int, vpp: int, gpus: int, domain: int) -> tuple[int, ...]:
    """After each stage but the last: 0 if the next is on the same rank, 1 if on the same fabric, else 2."""
    rank_of = {stage: rank for rank, stages in enumerate(stages_by_rank(schedule, pp, vpp)) for stage in stages}
    width, reaches = gpus // pp, []
    for stage in range(pp * vpp - 1):
        low, high = sorted((rank_of[stage], rank_of[stage + 1]))
        reaches.append(0 if low == high else 1 if low * width // domain == ((high + 1) * width - 1) // domain else 2)
    return tuple(reaches)


def shape_of(strategy: Strategy, global_batch: int) -> Shape:
    micro_batches = global_batch // (strategy.dp * strategy.micro_batch)
    extra = int(strategy.overlap_ep and strategy.schedule == "interleaved")
    return Shape(strategy.schedule, strategy.pp, strategy.vpp, micro_batches, extra)


def split_of(strategy: Strategy) -> Split:
    """For a strategy whose layers are written out."""
    assert strategy.layers_per_stage is not None
    others = strategy.encoder_layers_per_stage or (0,) * strategy.stages
    sizes = tuple(map(int.__add__, strategy.layers_per_stage, others))
    return tuple((full, size - full) for size, full in zip(sizes, strategy.recomputed(sizes), strict=True))
