"""What data parallelism allocates as a step goes by, beside the operators' own tensors.

PyTorch's FSDP and DeepSpeed gather a layer's weights before it runs, and reduce its gradients while the next one does.
What is alive therefore depends on where the step is: at the loss, in a layer's backward, or at the embedding. Each of
those becomes workspace of that layer kind, so a rank's memory stays linear in its layer counts.

The terms were read from their source, and are checked against dry runs in tests/heavy/test_ledger_against_dry_runs.py.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from simulator.cost.sharding import Replicas, State
from simulator.cost.state import compute_width, unsharded_weight_bytes
from simulator.cost.totals import Totals
from simulator.layers.ends import padded_vocab
from simulator.layers.loss import loss_kernel, loss_pieces
from simulator.layers.shard import FP32, Shard

# A layer's backward peaks in its MLP. By then it has made the gradient of one of the MLP's three matrices.
GRADIENT_SHARE_AT_PEAK = 1 / 3
# DeepSpeed's defaults, in parameters.
ZERO3_LIVE_PARAMETERS = 1e9
ZERO3_SUB_GROUP = 1e9
ZERO_BUCKET = 5e8


class Priced(Protocol):
    @property
    def totals(self) -> Totals: ...

    @property
    def state(self) -> State: ...


Counted = Sequence[tuple[int, Priced]]  # kinds of layers, each with their number


class Rank(NamedTuple):
    shard: Shard
    replicas: Replicas
    copies: int  # of the dense weights: dp x cp
    first: Priced
    layers: Counted
    last: Priced


class Ends(NamedTuple):
    """The workspace of the two ends of the model, in place of their operators' own."""

    embedding_bytes: float
    head_bytes: float


class Transients:
    """For frameworks with lasting buffers, where nothing comes and goes. The others refine it."""

    def __init__(self, rank: Rank) -> None:
        self.shard = rank.shard
        self.replicas = rank.replicas
        self.copies = rank.copies
        self.first = rank.first
        self.last = rank.last
        self.layers = rank.layers
        self.everything = [(1, rank.first), *rank.layers, (1, rank.last)]

    def saved_bytes(self, layer: Priced, *, recomputed: bool) -> float:
        """What a layer saves beyond its operators' tensors."""
        return 0.0

    def layer_workspace_bytes(self, layer: Priced, saved_bytes: float) -> float:
        """In place of the operators' own. The layer before it in the backward has freed `saved_bytes`."""
        return layer.totals.workspace_bytes

    def ends(self) -> Ends:
        return Ends(self.first.totals.workspace_bytes, self.last.totals.workspace_bytes)

    def lasting_bytes(self) -> float:
        return 0.0

    def update_bytes(self, layer: Priced) -> float:
        """In a pipeline: what a layer adds to its static bytes once the rank's activations are gone."""
        return layer.state.update_bytes + layer.state.late_gradient_bytes

    def closing_bytes(self) -> float:
        """Without a pipeline: the most that the rank adds to its static bytes once its activations are gone."""
        return sum(count * layer.state.update_bytes for count, layer in self.everything)

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """What the allocator has cached but cannot use at the peak of a rank with these layers.

        `spare_bytes` is by how much the fullest backward exceeds the moment after the last one; it may be negative.
        """
        return 0.0


class _Autograd(Transients):
    """Each matmul's backward makes its weight's gradient as a new tensor."""

    def weights(self, layer: Priced) -> float:
        parameters = layer.totals.parameters
        unquantised = parameters.vocabulary
        if not self.shard.framework.quantises_experts:
            unquantised += parameters.routed
        return unsharded_weight_bytes(self.shard.job, parameters.stored, parameters.trained, unquantised)

    def gradients(self, layer: Priced) -> float:
        return compute_width(self.shard.job) * layer.totals.parameters.trained

    @property
    def head_gradient(self) -> float:
        """A tied head has no parameters of its own, but makes a gradient all the same."""
        shard = self.shard
        return shard.trained(compute_width(shard.job) * padded_vocab(shard) * shard.model.hidden / shard.tp)

    @property
    def main(self) -> Priced:
        """The largest kind of layer."""
        return max((layer for _, layer in self.layers), key=self.weights)

    def _in_backward(self, layer: Priced, *, keeps_gradients: bool) -> float:
        """The operators' workspace, the residual stream's gradient, and the weights' gradients so far."""
        gradient_bytes = self.gradients(layer)
        workspace_bytes = layer.totals.workspace_bytes + GRADIENT_SHARE_AT_PEAK * gradient_bytes
        if keeps_gradients:
            workspace_bytes = max(workspace_bytes, gradient_bytes - layer.totals.saved_bytes / 2)
        return workspace_bytes + self.shard.hidden_bytes

    def _at_head(self, at_loss_bytes: float, at_matmul_bytes: float) -> float:
        """The head's workspace, given what else is alive in the loss's backward, and in that of its matmul."""
        shard = self.shard
        totals = self.last.totals
        kernel = loss_kernel(shard.job, shard.framework)
        if kernel == "linear" or (loss_pieces(shard) > 1 and kernel != "chunked"):  # the two are one moment
            return totals.workspace_bytes + max(at_loss_bytes, at_matmul_bytes)
        logits = shard.tokens * padded_vocab(shard) / shard.tp
        loss_saved_width = shard.framework.plain_loss_saved_bytes if kernel == "plain" else shard.value_bytes
        # By then the loss has freed what it saved, and left the logits' gradient.
        matmul_bytes = (shard.value_bytes - loss_saved_width) * logits + shard.hidden_bytes + at_matmul_bytes
        return max(totals.workspace_bytes + at_loss_bytes, matmul_bytes)

    def _logit_block_bytes(self) -> float:
        """The plain loss frees the 16-bit logits, and then asks only for fp32 tensors, which their block cannot hold."""
        shard = self.shard
        if loss_kernel(shard.job, shard.framework) != "plain":
            return 0.0
        return shard.value_bytes * shard.tokens * padded_vocab(shard) / shard.tp / loss_pieces(shard)

    def _workspace_block_bytes(self) -> float:
        """A layer's temporaries. A compiled layer fuses them away, or reuses its own buffers for them."""
        return 0.0 if self.shard.job.compile else self.main.totals.workspace_bytes

    def _late_bytes(self) -> float:
        return sum(count * layer.state.late_gradient_bytes for count, layer in self.everything)

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """The logits' block, and the blocks of the last step's gradients and of a layer's workspace."""
        return self._logit_block_bytes() + self.head_gradient + self._workspace_block_bytes()

    def _with_late_gradients(self, end_of_backward_bytes: float) -> float:
        """With one micro-batch a step, the gradients all exist only as the backward ends."""
        late_bytes = self._late_bytes()
        update_bytes = Transients.closing_bytes(self)
        return late_bytes + max(update_bytes, end_of_backward_bytes) if late_bytes else update_bytes

    def _first_layer_bytes(self) -> float:
        """The first layer's backward, which is the last to run, against the moment when all gradients exist."""
        _, layer = self.layers[0]
        own_bytes = layer.totals.saved_bytes + self.saved_bytes(layer, recomputed=False)
        # The very first layer has nothing to prefetch, so the one after it may be the fuller.
        late_bytes = layer.state.late_gradient_bytes
        unmade_bytes = late_bytes + min(late_bytes, layer.state.gathered_bytes) + self.last.state.late_gradient_bytes
        if not self.shard.model.tied_embeddings:
            unmade_bytes += self.first.state.late_gradient_bytes
        return own_bytes + self.layer_workspace_bytes(layer, 0) - unmade_bytes

    def closing_bytes(self) -> float:
        embedding_bytes = self.ends().embedding_bytes - self.first.state.late_gradient_bytes
        return self._with_late_gradients(max(embedding_bytes, self._first_layer_bytes()))


class _Unsharded(_Autograd):
    """One device, or DDP. The weights are the optimizer's, so with fp32 ones autocast casts them in each forward."""

    @property
    def casts_weights(self) -> bool:
        job = self.shard.job
        is_fp32 = job.base_weights == "fp32" if job.lora_rank else job.master_weights != "none"
        return is_fp32 and job.precision != "fp32"

    @property
    def gradient_copies(self) -> int:
        """A gradient is made in 16 bits, and under autocast then cast to fp32."""
        return 3 if self.casts_weights else 1

    def saved_bytes(self, layer: Priced, *, recomputed: bool) -> float:
        if not self.casts_weights:
            return 0.0 if recomputed else self._adapter_input_bytes()
        cast_bytes = compute_width(self.shard.job) * layer.totals.parameters.stored
        hidden_bytes = self.shard.hidden_bytes
        if recomputed:  # its input is fp32
            return hidden_bytes
        # The residual stream is fp32, so two norms save 2 more bytes a value, and five matmuls each cast their input.
        return cast_bytes + 5 * hidden_bytes

    def _adapter_input_bytes(self) -> float:
        """Each fp32 adapter casts its input, and saves that copy in place of the one that they could share."""
        shard = self.shard
        model = shard.model
        if not (shard.lora_rank and shard.framework.hugging_face):
            return 0.0
        targets = set(shard.job.lora_targets)
        widths = dict.fromkeys(("q", "k", "v", "gate", "up"), model.hidden)
        widths |= {"o": model.heads * model.head_dim, "down": model.ffn_hidden}
        if model.moe:
            widths |= dict.fromkeys(("gate", "up", "down"), 0)
        own_values = shard.tokens * sum(widths[target] for target in targets)
        width = FP32 if shard.job.master_weights == "none" else shard.value_bytes  # autocast casts it back
        if shard.job.lora_dropout:  # they have their own copies already
            return (width - shard.value_bytes) * own_values
        sharing = (("q", "k", "v"), ("gate", "up"), ("down",))
        shared_values = shard.tokens * sum(widths[group[0]] for group in sharing if targets.intersection(group))
        return width * own_values - shard.value_bytes * shared_values

    def layer_workspace_bytes(self, layer: Priced, saved_bytes: float) -> float:
        head = self.first if self.shard.model.tied_embeddings else self.last
        tied_bytes = self.head_gradient if self.shard.model.tied_embeddings and self.replicas.accumulates else 0
        return self._in_backward(layer, keeps_gradients=False) + head.state.late_gradient_bytes + tied_bytes

    def ends(self) -> Ends:
        cast_bytes = self.head_gradient if self.casts_weights else 0
        gradient_bytes = self.head_gradient + cast_bytes  # in the weights' type
        embedding_bytes = gradient_bytes * (3 if self.shard.model.tied_embeddings else 1)  # two, and their sum
        head_bytes = self._at_head(cast_bytes, self.gradient_copies * self.head_gradient)
        if self.casts_weights:
            head_bytes += 2 * self.shard.hidden_bytes  # the last norm's too are fp32
        return Ends(embedding_bytes, head_bytes)


class _Pipelined(_Autograd):
    """In PyTorch's pipeline FSDP keeps weights and gradients whole, so they are static."""

    def layer_workspace_bytes(self, layer: Priced, saved_bytes: float) -> float:
        return self._in_backward(layer, keeps_gradients=True)

    def update_bytes(self, layer: Priced) -> float:
        """The last backward frees whole weights, and reduces a copy of their gradients. The ends are largest."""
        if layer is not self.first and layer is not self.last:
            return layer.state.update_bytes
        reducing_bytes = layer.state.gradient_bytes * (1 + 1 / self.copies) - self.weights(layer)
        return max(layer.state.update_bytes, reducing_bytes)

    def ends(self) -> Ends:
        # A stage holds on to its output until its backward is over, and the last one's is the logits.
        shard = self.shard
        logit_bytes = shard.value_bytes * shard.tokens * padded_vocab(shard) / shard.tp
        if loss_pieces(shard) > 1:
            logit_bytes = 0
        at_loss_bytes = logit_bytes if loss_kernel(shard.job, shard.framework) == "plain" else 0
        embedding_bytes = self.first.totals.workspace_bytes + shard.hidden_bytes
        return Ends(embedding_bytes, self._at_head(at_loss_bytes, logit_bytes + self.head_gradient))

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """The pools of the streams that gather the weights before the step, and reduce the gradients after it."""
        gather_bytes = max(self.weights(layer) for _, layer in held)
        reduce_bytes = max(layer.state.gradient_bytes for _, layer in held)
        shard_bytes = sum(count * layer.state.gradient_bytes for count, layer in held) / self.copies
        has_head = any(layer is self.last for _, layer in held)
        own_bytes = super().idle_bytes(held, spare_bytes) if has_head else self._workspace_block_bytes()
        return own_bytes + gather_bytes + reduce_bytes + shard_bytes


class _Fsdp(_Autograd):
    """FSDP2. In a layer's backward it holds that layer's weights, the next one's, and the last one's reduce buffer.

    Hugging Face leaves the embedding and the head to the root unit, which stays gathered, and whose gradients wait
    until the backward ends. So does a tied embedding anywhere. Otherwise each of the two is a unit like a layer.
    """

    @property
    def has_root(self) -> bool:
        return self.shard.framework.hugging_face or self.shard.model.tied_embeddings

    def gathered(self, layer: Priced) -> float:
        """Nothing under ZeRO-2, where it is static, nor for a lone rank's shard that needs no cast."""
        if self.replicas.zero < 3:
            return 0.0
        return layer.state.gathered_bytes if self.shard.job.master_weights == "none" else self.weights(layer)

    def in_transit(self, layer: Priced) -> float:
        """The buffer of an all-gather, out of which the weights are then copied."""
        return layer.state.gathered_bytes

    def _root_bytes(self) -> float:
        return self.gathered(self.first) + self.gathered(self.last) if self.has_root else 0.0

    def _reduced(self, layer: Priced) -> float:
        """The input of a reduce-scatter, its output, and the output's cast."""
        state = layer.state
        return state.scattered_bytes + state.late_gradient_bytes + state.gradient_bytes if state.scattered_bytes else 0

    def layer_workspace_bytes(self, layer: Priced, saved_bytes: float) -> float:
        previous_bytes = max(0, layer.state.scattered_bytes - saved_bytes)
        if self.has_root:
            head_bytes = self._root_bytes() + self.head_gradient
        else:
            head_bytes = self.last.state.late_gradient_bytes
            previous_bytes = max(previous_bytes, self.last.state.scattered_bytes)
        weight_bytes = self.gathered(layer) + self.in_transit(layer)
        return self._in_backward(layer, keeps_gradients=True) + weight_bytes + previous_bytes + head_bytes

    def ends(self) -> Ends:
        first = self.first
        last = self.last
        prefetched_bytes = self.in_transit(self.main)
        previous_bytes = self.main.state.scattered_bytes
        if not self.has_root:
            at_matmul_bytes = self.gathered(last) + prefetched_bytes + self.head_gradient
            reducing_bytes = prefetched_bytes + self.head_gradient + last.state.scattered_bytes
            head_bytes = self._at_head(self.gathered(last), at_matmul_bytes)
            embedding_bytes = self.gradients(first) + max(self.gathered(first) + previous_bytes, self._reduced(first))
            return Ends(embedding_bytes, max(head_bytes, reducing_bytes - last.totals.saved_bytes))

        root_bytes = self._root_bytes()
        # The root prefetches the last layer as the backward starts, unless the loss is outside the model.
        at_loss_bytes = root_bytes + (prefetched_bytes if self.shard.framework.hugging_face else 0)
        head_bytes = self._at_head(at_loss_bytes, root_bytes + prefetched_bytes + self.head_gradient)
        # The next forward starts with the root's and the first layer's weights, each beside its all-gather's buffer.
        starting_bytes = 2 * (root_bytes + prefetched_bytes)
        gradient_tensors = 3 if self.shard.model.tied_embeddings else 2  # a tied one's two are then summed
        summing_bytes = root_bytes + gradient_tensors * self.head_gradient + previous_bytes
        reducing_bytes = self.gradients(first) + self.gradients(last) + self._reduced(first) + self._reduced(last)
        if not self.replicas.accumulates:  # that forward finds no gradients, and the root's shards are not yet made
            starting_bytes -= self._late_bytes()
            summing_bytes -= last.state.late_gradient_bytes
            reducing_bytes -= last.state.late_gradient_bytes
        return Ends(max(starting_bytes, summing_bytes, reducing_bytes), head_bytes)

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """All-gathers and reduce-scatters each have a stream, whose pool keeps their largest buffers.

        Sharded gradients are made on the second, so they and the activations never take each other's place.
        """
        gather_bytes = self.in_transit(self.main)
        if self.has_root:
            gather_bytes += self.weights(self.first) + self.weights(self.last)
            reduce_bytes = self._reduced(self.first)
        else:
            gather_bytes += self.weights(self.last)
            reduce_bytes = self.last.state.scattered_bytes
        apart_bytes = max(0, self._late_bytes() + min(0, spare_bytes))
        return self._logit_block_bytes() + self._workspace_block_bytes() + gather_bytes + reduce_bytes + apart_bytes

    def _whole_bytes(self) -> float:
        """Under ZeRO-2 the layers' whole weights count as static, though each is freed after its backward."""
        if self.replicas.zero == 3:
            return 0.0
        return sum(count * self.weights(layer) for count, layer in self.layers if layer.state.scattered_bytes)

    def closing_bytes(self) -> float:
        return max(0, super().closing_bytes() - self._whole_bytes())


class _DeepSpeed(_Autograd):
    """It reduces each gradient as it comes, through a bucket."""

    def _total(self, field: str) -> float:
        total: float = sum(count * getattr(layer.totals.parameters, field) for count, layer in self.everything)
        return total

    def _live_bytes(self) -> float:
        """ZeRO-3 keeps the weights that the backward will soon need again, up to a limit."""
        if self.replicas.zero < 3:
            return 0.0
        live_bytes = compute_width(self.shard.job) * min(ZERO3_LIVE_PARAMETERS, self._total("stored"))
        return max(live_bytes, self.weights(self.main))

    def lasting_bytes(self) -> float:
        job = self.shard.job
        zero = self.replicas.zero
        if zero == 0 or (zero == 1 and job.precision == "bf16" and job.grad_dtype == "fp32"):
            return 0.0
        bucket = self.shard.model.hidden**2 if self.shard.framework.hugging_face else ZERO_BUCKET  # Trainer's `auto`
        buckets = 1 if zero == 3 else 2
        return buckets * compute_width(job) * bucket

    def layer_workspace_bytes(self, layer: Priced, saved_bytes: float) -> float:
        head_bytes = self.head_gradient if self.shard.model.tied_embeddings else self.last.state.late_gradient_bytes
        has_experts = layer.totals.parameters.routed > 0  # all of them are two tensors, and each is reduced whole
        return self._in_backward(layer, keeps_gradients=has_experts) + self._live_bytes() + head_bytes

    def ends(self) -> Ends:
        live_bytes = self._live_bytes()
        # A gradient that is larger than the bucket is reduced in a copy of its own.
        copies = 2 if self.replicas.zero else 1
        if self.shard.model.tied_embeddings:
            copies = 3
        return Ends(copies * self.head_gradient, self._at_head(live_bytes, live_bytes + self.head_gradient))

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """The optimizer's flat tensors are larger than any activation's block, and gathers have their own stream."""
        apart_bytes = max(0, self.closing_bytes() + min(0, spare_bytes)) / 2 if self.replicas.pp == 1 else 0
        return super().idle_bytes(held, spare_bytes) + self.weights(self.main) + apart_bytes

    def closing_bytes(self) -> float:
        job = self.shard.job
        if self.replicas.zero < 3 or job.optimizer_offload:
            return super().closing_bytes()
        # ZeRO-3 steps one sub-group at a time, on a flat fp32 copy of its gradients.
        sub_group = min(ZERO3_SUB_GROUP, self._total("trained") / self.copies)
        width = FP32 if job.grad_dtype == "fp32" else FP32 + compute_width(job)
        return max(super().closing_bytes(), width * sub_group)


def transients(rank: Rank) -> Transients:
    framework = rank.shard.framework
    replicas = rank.replicas
    kind = Transients
    if framework.data_parallel == "deepspeed":
        kind = _DeepSpeed
    elif framework.data_parallel == "pytorch" and replicas.pp > 1:
        kind = _Pipelined
    elif framework.data_parallel == "pytorch":
        is_unsharded = replicas.zero < 2 or (framework.hugging_face and rank.copies == 1)
        kind = _Unsharded if is_unsharded else _Fsdp
    return kind(rank)
