"""One device or DDP, FSDP2, and FSDP2 in a pipeline."""

from simulator.cost.state import compute_width, offloads_shards
from simulator.cost.transients.base import Autograd, Counted, Ends, Priced
from simulator.layers.loss import loss_kernel, loss_pieces
from simulator.layers.shard import FP32, Shard

# Without a pipeline the next forward fills part of a reduce buffer's block with activations. From dry runs.
IDLE_OUTGROWN_SHARE = 0.5


def _reduces_head_in_loss(shard: Shard) -> bool:
    """torchtitan's `ChunkedLossWrapper` adds up its pieces' gradients of the head, and reduces them after the last."""
    return shard.job.cross_entropy_chunks > 1 and not shard.framework.hugging_face and not shard.lora_rank


class Unsharded(Autograd):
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
            # Autocast caches its copies until the forward ends, which is where this loss has its peak.
            peaks_in_forward = loss_kernel(self.shard.job, self.shard.framework) == "upcast"
            return hidden_bytes + cast_bytes if peaks_in_forward else hidden_bytes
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


class Pipelined(Autograd):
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
        logit_bytes = shard.value_bytes * self.logits
        if loss_pieces(shard) > 1:
            logit_bytes = 0
        at_loss_bytes = logit_bytes if loss_kernel(shard.job, shard.framework) == "plain" else 0
        embedding_bytes = self.first.totals.workspace_bytes + shard.hidden_bytes
        if shard.framework.whole_embedding_gradient and shard.tp > 1:
            # It adds up whole too, and this TP rank's rows are copied out of it only as the step ends.
            embedding_bytes += (shard.tp - 1) * self.first.state.gradient_bytes - self.gradients(self.first)
        head_bytes = self._at_head(at_loss_bytes, logit_bytes + self.head_gradient)
        if _reduces_head_in_loss(shard):
            # It does so in every micro-batch: a copy of the whole sum, its shard, and that of the earlier ones.
            reducing_bytes = self.last.state.gradient_bytes * (1 + 2 / self.copies)
            head_bytes = max(head_bytes, self.head_gradient + reducing_bytes)
        return Ends(embedding_bytes, head_bytes)

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """The pools of the streams that gather the weights before the step, and reduce the gradients after it."""
        gather_bytes = max((self.weights(layer) for _, layer in held), default=0)
        reduce_bytes = max((layer.state.gradient_bytes for _, layer in held), default=0)
        shard_bytes = sum(count * layer.state.gradient_bytes for count, layer in held) / self.copies
        has_head = any(layer is self.last for _, layer in held)
        own_bytes = self._workspace_block_bytes()
        if has_head:
            own_bytes = super().idle_bytes(held, spare_bytes) + self._outgrown_bytes()
        return own_bytes + gather_bytes + reduce_bytes + shard_bytes


class Fsdp(Autograd):
    """FSDP2. In a layer's backward it holds that layer's weights, the next one's, and the last one's reduce buffer.

    Hugging Face leaves the embedding and the head to the root unit, which stays gathered, and whose gradients wait
    until the backward ends. So does a tied embedding anywhere. Otherwise each of the two is a unit like a layer.
    """

    @property
    def has_root(self) -> bool:
        return self.shard.framework.hugging_face or self.shard.model.tied_embeddings

    def gathered(self, layer: Priced) -> float:
        """Nothing under ZeRO-2, where it is static, nor for a lone rank's shard that needs no cast or fetch."""
        if self.replicas.zero < 3:
            return 0.0
        if offloads_shards(self.shard.job):
            return self.weights(layer)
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
        backward_bytes = self._in_backward(layer, keeps_gradients=True) + weight_bytes + previous_bytes + head_bytes
        # The forward holds the buffers of this layer's all-gather and of the one before. That may be more.
        forward_bytes = self._root_bytes() + self.gathered(layer) + 2 * self._forward_buffer_bytes(layer)
        return max(backward_bytes, forward_bytes - layer.totals.saved_bytes)  # it has yet to make those

    def _forward_buffer_bytes(self, layer: Priced) -> float:
        """Even where the weights then stay for the backward, each forward gathers them."""
        return self.weights(layer) if self.copies > 1 else 0.0

    def _at_loss_forward_bytes(self) -> float:
        """The last layer's buffer is freed only when the model's forward ends, and Hugging Face's includes the loss.

        Of the plain loss's peak in the backward, only two bytes a logit are then missing.
        """
        shard = self.shard
        if not shard.framework.hugging_face or loss_kernel(shard.job, shard.framework) != "plain":
            return 0.0
        loss_bytes = self.last.totals.workspace_bytes - self._logit_block_bytes()
        return loss_bytes + self._root_bytes() + self._forward_buffer_bytes(self.main)

    def recompute_workspace_bytes(self, layer: Priced) -> float:
        """Under `pins_recomputed_inputs` the backward frees no layer's input, and adds a gradient to each."""
        shard = self.shard
        if not (shard.framework.pins_recomputed_inputs and shard.lora_rank and layer.state.gathered_bytes):
            return 0.0
        return shard.model.layers * layer.totals.input_bytes

    def _chunked_head_bytes(self) -> float:
        """While the loss runs, the head's weights stay whole beside the sum, and all activations are still there."""
        if not _reduces_head_in_loss(self.shard):
            return 0.0
        head = self.first if self.shard.model.tied_embeddings else self.last
        sum_bytes = head.state.scattered_bytes
        in_a_piece_bytes = max(self.last.totals.workspace_bytes, self.head_gradient)
        return self.gathered(head) + sum_bytes + max(in_a_piece_bytes, self._reduced(head))

    def ends(self) -> Ends:
        ends = self._ends_in_one_piece()
        return ends._replace(head_bytes=max(ends.head_bytes, self._chunked_head_bytes()))

    def _ends_in_one_piece(self) -> Ends:
        first = self.first
        last = self.last
        prefetched_bytes = self.in_transit(self.main)
        previous_bytes = self.main.state.scattered_bytes
        if not self.has_root:
            at_matmul_bytes = self.gathered(last) + prefetched_bytes + self.head_gradient
            reducing_bytes = prefetched_bytes + self.head_gradient + last.state.scattered_bytes
            # A frozen head has no gradient, so it may peak as the forward copies it out of its all-gather's buffer.
            gathering_bytes = self.gathered(last) + self.in_transit(last) + self.in_transit(self.main)
            without_saved_bytes = max(reducing_bytes, gathering_bytes) - last.totals.saved_bytes
            head_bytes = self._at_head(self.gathered(last), at_matmul_bytes)
            making_bytes = first.totals.workspace_bytes + self.gathered(first) + previous_bytes
            embedding_bytes = max(making_bytes, self.gradients(first) + self._reduced(first))
            return Ends(embedding_bytes, max(head_bytes, without_saved_bytes))

        root_bytes = self._root_bytes()
        # The root prefetches the last layer as the backward starts, unless the loss is outside the model.
        at_loss_bytes = root_bytes + (prefetched_bytes if self.shard.framework.hugging_face else 0)
        head_bytes = self._at_head(at_loss_bytes, root_bytes + prefetched_bytes + self.head_gradient)
        head_bytes = max(head_bytes, self._at_loss_forward_bytes())
        # The next forward starts with the root's and the first layer's weights, each beside its all-gather's buffer.
        starting_bytes = 2 * (root_bytes + prefetched_bytes)
        gradient_tensors = 3 if self.shard.model.tied_embeddings else 2  # a tied one's two are then summed
        summing_bytes = root_bytes + gradient_tensors * self.head_gradient + previous_bytes
        reducing_bytes = self.gradients(first) + self.gradients(last) + self._reduced(first) + self._reduced(last)
        if not self.replicas.accumulates:  # that forward finds no gradients, and the root's shards are not yet made
            starting_bytes -= self._late_bytes()
            summing_bytes -= last.state.late_gradient_bytes
            reducing_bytes -= last.state.late_gradient_bytes
        embedding_bytes = max(starting_bytes, summing_bytes, reducing_bytes)
        if self.replicas.accumulates:  # without, `closing_bytes` takes them off
            embedding_bytes = max(0, embedding_bytes - self._whole_bytes())
        return Ends(embedding_bytes, head_bytes)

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
        main_bytes = self._logit_block_bytes() + self._workspace_block_bytes()
        main_bytes += IDLE_OUTGROWN_SHARE * self._outgrown_bytes()
        return main_bytes + gather_bytes + reduce_bytes + apart_bytes

    def _whole_bytes(self) -> float:
        """Under ZeRO-2 the layers' whole weights count as static, though each is freed after its backward."""
        if self.replicas.zero == 3:
            return 0.0
        return sum(count * self.weights(layer) for count, layer in self.layers if layer.state.scattered_bytes)

    def closing_bytes(self) -> float:
        return max(0, super().closing_bytes() - self._whole_bytes())
