"""The questions that the ledger asks, and what all frameworks on PyTorch's autograd have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from simulator.cost.sharding import Replicas, State, with_padded_experts
from simulator.cost.state import compute_width, unsharded_weight_bytes
from simulator.cost.totals import Totals
from simulator.layers.ends import padded_vocab
from simulator.layers.loss import loss_kernel, loss_pieces
from simulator.layers.shard import FP32, Shard

# A layer's backward peaks in its MLP. By then it has made the gradient of one of the MLP's three matrices.
GRADIENT_SHARE_AT_PEAK = 1 / 3
FP32_LOSSES = ("plain", "upcast")  # they cast all the logits first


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

    def recompute_workspace_bytes(self, layer: Priced) -> float:
        """What full recompute adds to that."""
        return 0.0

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


class Autograd(Transients):
    """Each matmul's backward makes its weight's gradient as a new tensor."""

    def weights(self, layer: Priced) -> float:
        """Whole, as the layer reads them."""
        shard = self.shard
        shards = min(self.copies, self.replicas.zero_group or self.copies)
        parameters = with_padded_experts(shard.model, shard.framework, self.replicas, layer.totals.parameters, shards)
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
    def logits(self) -> float:
        """How many a micro-batch has on this rank."""
        shard = self.shard
        return shard.tokens * padded_vocab(shard) / shard.tp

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
        loss_saved_width = shard.framework.plain_loss_saved_bytes if kernel in FP32_LOSSES else shard.value_bytes
        # By then the loss has freed what it saved, and left the logits' gradient.
        matmul_bytes = (shard.value_bytes - loss_saved_width) * self.logits + shard.hidden_bytes + at_matmul_bytes
        return max(totals.workspace_bytes + at_loss_bytes, matmul_bytes)

    def _logit_block_bytes(self) -> float:
        """The plain loss frees the 16-bit logits, and then asks for fp32 tensors, which their block cannot hold."""
        shard = self.shard
        if loss_kernel(shard.job, shard.framework) not in FP32_LOSSES:
            return 0.0
        return shard.value_bytes * self.logits / loss_pieces(shard)

    def _outgrown_bytes(self) -> float:
        """By how much the buffer that reduces the vocabulary's gradients exceeds the largest block that the loss left.

        It holds the head's in fp32, or the head's and the embedding's in 16 bits.
        """
        shard = self.shard
        kernel = loss_kernel(shard.job, shard.framework)
        width = FP32 if kernel in FP32_LOSSES else shard.value_bytes
        block_bytes = 0.0
        if kernel != "linear":
            block_bytes = width * self.logits / loss_pieces(shard)
        return max(0, 2 * self.head_gradient - block_bytes)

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
