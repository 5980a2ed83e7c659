"""Builds the balancer's table for one layout: each layer's pass, with recompute, sharding and offloading."""

from typing import NamedTuple

from simulator.cost import graphs, hops, recompute, second_copies, waits
from simulator.cost.grid import Grid
from simulator.cost.overlap import (
    exposed_s,
    exposed_share,
    fsdp_backward_wait_s,
    fsdp_forward_wait_s,
    interleaved_wait_s,
    sync_wait_s,
)
from simulator.cost.passes import Passes
from simulator.cost.sharding import Replicas, State, can_overlap_dp
from simulator.cost.state import gradient_width, sharding_buffer_bytes
from simulator.cost.table import Pass, Row, Table
from simulator.cost.totals import MatrixShape, Parameters, Totals
from simulator.cost.transients import Rank, transients
from simulator.hardware.host import host_copy_rate
from simulator.hardware.network import Placement
from simulator.layers import ends
from simulator.layers.shard import WORD
from simulator.layers.stack import LayerKind
from simulator.schedules import SCHEDULES, Shape
from simulator.spec import GIB, Strategy

FULL, PLAIN = range(2)  # the options of a row: the whole layer recomputed, or only the strategy's modules
LIBRARY_WORKSPACE_BYTES = 0.06 * GIB  # cuBLAS and cuDNN; inferred from Megatron's allocated memory on B200
# Under EP overlap Megatron FSDP prefetches no layer whose backward is still to come, which is half of a forward's.
UNFETCHED_UNDER_EP_OVERLAP = 0.5
FORWARD_SHARE = 1 / 3  # of a cost that is known only for a whole pass: a backward is twice a forward's work
BACKWARD_SHARE = 2 / 3


class Layer(NamedTuple):
    """A layer kind on one rank: all that its row is made from."""

    kind: LayerKind
    totals: Totals
    state: State


class Tail(NamedTuple):
    """What a layer adds to the step after the pipeline has drained."""

    sync_s: float
    optimizer_s: float


class Costing:
    """A layout up to its vpp and recompute, which a search varies last.

    `body` has one `Layer` for each kind of the model's layers. `first` is the embedding, and `last` the head.
    """

    def __init__(
        self,
        passes: Passes,
        grid: Grid,
        replicas: Replicas,
        *,
        overlap_dp: bool,
        schedule: str,
        offload_share: float = 1,
    ) -> None:
        self.passes = passes
        self.grid = grid
        self._scenario = passes.scenario
        self._shard = passes.shard(grid)
        copies = passes.scenario.cluster.gpus // (grid.dense.tp * replicas.pp)
        sequences_at_once = grid.dense.micro_batch * copies // grid.dense.cp
        self.replicas = replicas._replace(accumulates=passes.scenario.job.global_batch > sequences_at_once)
        constants = passes.scenario.constants
        overlap_dp = overlap_dp and can_overlap_dp(passes.scenario, replicas.zero)
        self._fsdp_share = exposed_share(constants.fsdp_exposed, overlapped=overlap_dp)
        self._sync_share = exposed_share(constants.dp_exposed, overlapped=overlap_dp)
        self._sends_block = replicas.pp > 1 and SCHEDULES[schedule].chunks == 1
        self._offload_share = offload_share
        self._copy_share = exposed_share(constants.offload_exposed, overlapped=True)
        self._ends_meet = replicas.pp == 1 or SCHEDULES[schedule].folded  # one rank has the embedding and the head

        self.straggling = passes.straggling  # what waiting for other ranks does to a pass

        self._costs: dict[tuple[LayerKind, tuple[str, ...] | None], Pass] = {}
        self.body = [self._with_waits(self._layer(kind)) for kind in passes.stack.kinds]
        self.first = self._layer(passes.stack.first)
        self.last = self._last_layer()
        counted = list(zip(passes.stack.counts, self.body, strict=True))
        self.transients = transients(Rank(self._shard, self.replicas, copies, self.first, counted, self.last))
        self._ends = self.transients.ends()

    @classmethod
    def of(cls, passes: Passes, strategy: Strategy) -> "Costing":
        grid = Grid.of(strategy)
        replicas = Replicas(strategy.tp, grid.experts.ranks, strategy.pp, strategy.zero, strategy.zero_group)
        return cls(
            passes,
            grid,
            replicas,
            overlap_dp=strategy.overlap_dp,
            schedule=strategy.schedule,
            offload_share=strategy.activation_offload_share,
        )

    def _layer(self, kind: LayerKind, extra: Parameters | None = None) -> Layer:
        totals = self.passes.layer(kind, self.grid)
        if extra:
            totals = totals._replace(parameters=Parameters.added([totals.parameters, extra]))
        state = self.passes.state(self.replicas, totals.parameters)
        return Layer(kind, totals, state)

    def _last_layer(self) -> Layer:
        """The head's operators list one vocabulary matrix. What the rank really holds depends on the embedding."""
        model = self._scenario.model
        # Beyond its first stage Megatron gives even a tied head a matrix of its own.
        shares_head = model.tied_embeddings and not self._scenario.framework.transformer_engine
        if self._ends_meet and model.tied_embeddings:
            weights = -self._vocab_weights()  # the head uses the embedding's
        elif not self._ends_meet and model.mtp_layers and not shares_head:
            weights = self._vocab_weights()  # MTP needs a copy of the embedding
        else:
            return self._layer(self.passes.stack.last)
        trained = weights if self._trains_embedding() else 0
        return self._layer(self.passes.stack.last, Parameters(dense=weights, dense_trained=trained, vocabulary=weights))

    def _vocab_weights(self) -> int:
        rows = ends.padded_vocab(self._shard) // self.grid.dense.tp
        return rows * self._scenario.model.hidden

    def _trains_embedding(self) -> bool:
        return not (self._scenario.model.frozen or self._scenario.job.lora_rank)

    def _with_waits(self, layer: Layer) -> Layer:
        totals = layer.totals
        if self._sends_block:
            totals = waits.with_blocking_sends(self.passes, self.grid, layer.kind, totals)
        totals = waits.with_waits(self.passes, self.grid, layer.kind, self.replicas, totals)
        return layer if totals is layer.totals else layer._replace(totals=totals)

    def reference_s(self, layer: Layer) -> float:
        """DPO runs one more forward, of its frozen reference model. It counts with the recompute."""
        if self._scenario.job.objective != "dpo":
            return 0.0
        forward_s = layer.totals.forward.total_s
        return forward_s + fsdp_forward_wait_s(layer.state.gather_s, forward_s, self._fsdp_share)

    def cost(self, layer: Layer, modules: tuple[str, ...] | None) -> Pass:
        """Under selective recompute of `modules`, or under full recompute if that is None."""
        if layer is self.last and not self._scenario.model.mtp_layers:
            modules = ()  # they apply to layers, and the head has none
        cost = self._costs.get((layer.kind, modules))
        if cost is None:
            cost = self._price(layer, modules)
            self._costs[layer.kind, modules] = cost
        return cost

    def _price(self, layer: Layer, modules: tuple[str, ...] | None) -> Pass:
        totals = layer.totals
        if modules is None:
            rerun_s, saved_bytes = recompute.full(totals)
        else:
            rerun_s, saved_bytes = recompute.selective(totals, modules)
        forward_s, backward_s = self._sharded_times_s(layer, rerun_s)
        saved_bytes, workspace_bytes = self._held_bytes(layer, saved_bytes, modules)

        host_bytes = 0.0
        if self._scenario.job.activation_offload and layer is not self.first and layer is not self.last:
            resident_bytes = self.passes.resident_bytes(layer.kind, self.grid)
            host_bytes = self._offload_share * max(0, saved_bytes - resident_bytes)
            saved_bytes -= host_bytes
            workspace_bytes += 2 * host_bytes  # they come back for the backward, and the next layer's meanwhile
            copy_s = host_bytes / host_copy_rate(self._scenario.device, self._scenario.cluster)
            forward_s += exposed_s(copy_s, forward_s, self._copy_share)
            backward_s += exposed_s(copy_s, backward_s + rerun_s, self._copy_share)

        slowdown = self.straggling * self._scenario.constants.time_scale
        memory_scale = self._scenario.constants.memory_scale
        return Pass(
            forward_s=slowdown * forward_s,
            backward_s=slowdown * (backward_s + rerun_s + self.reference_s(layer)),
            saved_bytes=memory_scale * saved_bytes,
            workspace_bytes=memory_scale * workspace_bytes,
            weight_s=slowdown * totals.weight_s,
            host_bytes=host_bytes,
        )

    def _held_bytes(self, layer: Layer, kept_bytes: float, modules: tuple[str, ...] | None) -> tuple[float, float]:
        """What a pass saves, and its workspace, given what recompute leaves of its operators' tensors."""
        totals = layer.totals
        rebuilt_bytes = totals.saved_bytes - kept_bytes
        if layer is self.first:
            return kept_bytes, rebuilt_bytes + self._ends.embedding_bytes
        graph_bytes = graphs.fixed_bytes(self._shard, layer.kind, totals.input_bytes, modules or ())
        if layer is self.last:
            mtp_bytes = self._scenario.model.mtp_layers * graph_bytes
            return kept_bytes + mtp_bytes, rebuilt_bytes + self._ends.head_bytes

        recomputed = modules is None
        added_bytes = self.transients.saved_bytes(layer, recomputed=recomputed)
        copy_bytes = second_copies.attention_output_bytes(self._shard, self._scenario.device, layer.kind)
        if recomputed:
            rebuilt_bytes += copy_bytes
            rebuilt_bytes += self.transients.saved_bytes(layer, recomputed=False) - added_bytes
            rebuilt_bytes += self.transients.recompute_workspace_bytes(layer)
            if self._shard.is_eager:  # the first norm saves a copy of the layer's input, and not the input itself
                rebuilt_bytes += totals.input_bytes
        else:
            added_bytes += copy_bytes + second_copies.shared_output_bytes(self._shard, self.grid, layer.kind)
        added_bytes += graph_bytes
        saved_bytes = kept_bytes + added_bytes
        return saved_bytes, rebuilt_bytes + self.transients.layer_workspace_bytes(layer, saved_bytes)

    def _sharded_times_s(self, layer: Layer, rerun_s: float) -> tuple[float, float]:
        """The forward and the backward with what ZeRO-2 and 3 add to each. Recompute hides traffic, but is left out."""
        state = layer.state
        forward_s = layer.totals.forward.total_s
        backward_s = layer.totals.backward.total_s
        if not (state.gather_s or state.scatter_s or state.copy_s):
            return forward_s, backward_s
        gather_wait_s = fsdp_forward_wait_s(state.gather_s, forward_s, self._fsdp_share)
        unfetched_share = UNFETCHED_UNDER_EP_OVERLAP * self.passes.ep_overlap(self.grid).paired_share
        forward_s += gather_wait_s + unfetched_share * (state.gather_s - gather_wait_s)
        forward_s += FORWARD_SHARE * state.copy_s
        if backward_s:
            cover_s = backward_s + rerun_s
            backward_s += fsdp_backward_wait_s(state.regather_s, state.scatter_s, cover_s, self._fsdp_share)
            backward_s += BACKWARD_SHARE * state.copy_s
        return forward_s, backward_s

    def tail(self, layer: Layer, vpp: int) -> Tail:
        sync_s = self._sync_wait_s(layer, micro_batches=1)
        if vpp > 1:
            sync_s = interleaved_wait_s(sync_s, self._sync_wait_s(layer, micro_batches=self.replicas.pp), vpp)
        return Tail(self.passes.slowdown * sync_s, self.passes.slowdown * layer.state.optimizer_s)

    def _sync_wait_s(self, layer: Layer, micro_batches: int) -> float:
        forward_s = 0.0
        if self._scenario.framework.overlaps_weight_gather:
            forward_s = micro_batches * layer.totals.forward.total_s
        backward_s = micro_batches * layer.totals.backward.total_s
        return sync_wait_s(layer.state.reduce_s, layer.state.broadcast_s, forward_s, backward_s, self._sync_share)

    def row(self, layer: Layer, vpp: int, options: tuple[Pass, ...]) -> Row:
        memory_scale = self._scenario.constants.memory_scale
        static_bytes = layer.state.static_bytes
        if layer is self.last:
            static_bytes += self._placeholder_bytes(layer.totals.matrices - self._body_matrices())
        if layer is self.first or (layer is self.last and not self._ends_meet):
            static_bytes += self._mask_bytes()
        update_bytes = memory_scale * self._update_bytes(layer)
        static_bytes *= memory_scale
        if graphs.hold_all_activations(self._shard):  # so the optimizer's temporaries come on top of those
            static_bytes += update_bytes
            update_bytes = 0.0
        elif self._scenario.job.cuda_graphs and layer.state.update_bytes and any(layer is own for own in self.body):
            update_bytes += graphs.pool_bytes(self.passes, self.grid, layer.kind, options[PLAIN].saved_bytes)
        return Row(
            name=layer.kind.name,
            options=options,
            static_bytes=static_bytes,
            update_bytes=update_bytes,
            tail_s=sum(self.tail(layer, vpp)),
        )

    def _update_bytes(self, layer: Layer) -> float:
        """Without a pipeline one rank has all layers, so the embedding's row can carry what is no sum over them."""
        if self.replicas.pp > 1:
            return self.transients.update_bytes(layer)
        return self.transients.closing_bytes() if layer is self.first else 0.0

    def _mask_bytes(self) -> float:
        """The loader's mask takes a byte for each pair of tokens, and is cut for CP only once it is on the device."""
        job = self._scenario.job
        return self.grid.dense.micro_batch * job.seq_len**2 if job.dataloader_mask else 0

    def _receive_bytes(self, shape: Shape) -> float:
        """PyTorch's pipeline keeps a buffer for each micro-batch's tensor from one neighbour of a stage."""
        if shape.pp == 1 or self._scenario.framework.data_parallel != "pytorch":
            return 0.0
        return self._scenario.constants.memory_scale * shape.micro_batches * self._shard.carried_bytes

    def _body_matrices(self) -> frozenset[MatrixShape]:
        return frozenset().union(*(layer.totals.matrices for layer in self.body))

    def _placeholder_bytes(self, matrices: frozenset[MatrixShape]) -> float:
        """Transformer Engine hands autograd a dummy gradient for each weight, and caches one of each shape."""
        if not self._scenario.framework.placeholder_gradients:
            return 0
        return WORD * sum(outputs * inputs for outputs, inputs in matrices)

    def buffer_bytes(self) -> float:
        """What every rank holds beside its layers."""
        states = [layer.state for layer in (*self.body, self.first, self.last)]
        gathered_bytes = max(state.gathered_bytes for state in states)
        scattered_bytes = max(state.scattered_bytes for state in states)
        placeholder_bytes = self._placeholder_bytes(self._body_matrices())
        sharding_bytes = sharding_buffer_bytes(self._scenario.framework, gathered_bytes, scattered_bytes)
        total_bytes = LIBRARY_WORKSPACE_BYTES + sharding_bytes + placeholder_bytes + self.transients.lasting_bytes()
        return self._scenario.constants.memory_scale * total_bytes

    def hop_bytes(self) -> float:
        return hops.hop_bytes(self._shard)

    def table(self, shape: Shape, modules: tuple[str, ...]) -> Table:
        slowdown = self.passes.slowdown
        rows = [self.row(layer, shape.vpp, (self.cost(layer, None), self.cost(layer, modules))) for layer in self.body]
        hops_s = hops.hops_s(self.passes.network, self._scenario.cluster, shape, self.hop_bytes())
        # Every stage receives from two neighbours, but for the two ends.
        receive_bytes = self._receive_bytes(shape)
        first = self.row(self.first, shape.vpp, (self.cost(self.first, ()),))
        last = self.row(self.last, shape.vpp, (self.cost(self.last, modules),))
        if receive_bytes:
            first = first._replace(static_bytes=first.static_bytes - receive_bytes)
            last = last._replace(static_bytes=last.static_bytes - receive_bytes)
        overhead_s = slowdown * (waits.step_overhead_s(self._scenario) + self._shared_embedding_sync_s())
        loader_s = self._loader_wait_s(shape)
        return Table(
            shape=shape,
            rows=tuple(rows),
            layers=self.passes.stack.layers,
            first=first,
            last=last,
            hops_s=tuple([slowdown * hop_s for hop_s in hops_s]),
            pass_s=slowdown * self._pass_start_s(shape),
            step_s=overhead_s + loader_s,
            buffer_bytes=self.buffer_bytes() + 2 * shape.vpp * receive_bytes,
            loader_s=loader_s,
        )

    def _loader_wait_s(self, shape: Shape) -> float:
        """In a step. The mean rank's work without recompute hides it, so that it is the same for every split."""
        job = self._scenario.job
        if not job.dataloader_mask:
            return 0.0
        counted = [(1, self.first), *zip(self.passes.stack.counts, self.body, strict=True), (1, self.last)]
        whole_s = sum(count * sum(self._sharded_times_s(layer, rerun_s=0)) for count, layer in counted)
        busy_s = self.straggling * whole_s / shape.pp
        wait_s = waits.loader_wait_s(job, self.grid.dense.micro_batch, busy_s)
        return self._scenario.constants.time_scale * shape.micro_batches * wait_s

    def _pass_start_s(self, shape: Shape) -> float:
        layers = self.passes.stack.layers
        usual_kind = self.body[layers[-1]].kind
        layers_per_stage = len(layers) / shape.stages
        return waits.pass_start_s(self.passes, self.grid, usual_kind, layers_per_stage, sends_block=self._sends_block)

    def _shared_embedding_sync_s(self) -> float:
        """The two ends of the pipeline add up their gradients of an embedding that both hold."""
        model = self._scenario.model
        both_hold_it = not self._ends_meet and (model.tied_embeddings or model.mtp_layers)
        if not (both_hold_it and self._trains_embedding()):
            return 0
        size_bytes = self._vocab_weights() * gradient_width(self._scenario.job)
        network = self.passes.network
        pipeline = network.place(self.replicas.pp, stride=self._scenario.cluster.gpus // self.replicas.pp)
        pair = Placement(ranks=2, local=2 if pipeline.nodes == 1 else 1, pods=min(2, pipeline.pods))
        return network.collective_s("all_reduce", pair, size_bytes)
