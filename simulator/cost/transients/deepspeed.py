"""DeepSpeed's ZeRO."""

from simulator.cost.state import calls_for_bf16_optimizer, compute_width
from simulator.cost.transients.base import Autograd, Counted, Ends, Priced
from simulator.layers.hugging_face_experts import adapted_expert_matrices, is_gpt_oss_kind
from simulator.layers.shard import FP32

# DeepSpeed's defaults, in parameters.
ZERO3_LIVE_PARAMETERS = 1e9
ZERO3_SUB_GROUP = 1e9
ZERO_BUCKET = 5e8

FP64 = 8
UP_STACK_SHARE = 2 / 3  # of the experts' weights: the gate and the up-projection


class DeepSpeed(Autograd):
    """It reduces each gradient as it comes, through a bucket."""

    def _total(self, field: str) -> float:
        total: float = sum(count * getattr(layer.totals.parameters, field) for count, layer in self.everything)
        return total

    def _live_bytes(self) -> float:
        """ZeRO-3 keeps the weights that the backward will soon need again, up to a limit."""
        if self.replicas.zero < 3:
            return 0.0
        live_bytes = compute_width(self.shard.job) * min(ZERO3_LIVE_PARAMETERS, self._total("stored"))
        return max(live_bytes, self.weights(self.main) + self.weights(self.first))  # a layer, beside the head's matrix

    def saved_bytes(self, layer: Priced, *, recomputed: bool) -> float:
        return 0.0 if recomputed else self._pinned_stack_bytes(layer)

    def recompute_workspace_bytes(self, layer: Priced) -> float:
        """The stacks that a layer pins as it runs again are among the live weights."""
        return -self._pinned_stack_bytes(layer)

    def _pinned_stack_bytes(self, layer: Priced) -> float:
        """ZeRO-3 frees a weight by emptying its parameter, so a view that the backward has saved keeps it gathered.

        It replaces the linear function to prevent that, but not the experts' matmuls, which save transposed stacks.
        """
        shard = self.shard
        moe = shard.model.moe
        if not (moe and self.replicas.zero == 3 and shard.framework.stacks_experts):
            return 0.0
        if is_gpt_oss_kind(moe):  # its stacks are stored transposed
            return 0.0
        if adapted_expert_matrices(shard.model, shard.job, shard.framework):  # the matmuls save copies instead
            return 0.0
        return compute_width(shard.job) * layer.totals.parameters.routed

    @property
    def _has_buckets(self) -> bool:
        """Stage 0, and stage 1 with fp32 gradients, are other optimizers."""
        zero = self.replicas.zero
        return zero > 0 and not calls_for_bf16_optimizer(self.shard.job, zero)

    def lasting_bytes(self) -> float:
        job = self.shard.job
        zero = self.replicas.zero
        if not self._has_buckets:
            return 0.0
        bucket = self.shard.model.hidden**2 if self.shard.framework.hugging_face else ZERO_BUCKET  # Trainer's `auto`
        buckets = 1 if zero == 3 else 2
        return buckets * compute_width(job) * bucket + self._pinned_gradient_bytes()

    def _pinned_gradient_bytes(self) -> float:
        """ZeRO-2 accumulates 16-bit gradients in views of what it reduced, so a rank may keep the embedding's whole."""
        if self.replicas.zero != 2 or not self.replicas.accumulates or self.shard.job.grad_dtype == "fp32":
            return 0.0
        own_bytes = compute_width(self.shard.job) * self._total("trained") / self.copies
        return max(0, self.head_gradient - own_bytes)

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
        embedding_bytes = copies * self.head_gradient
        # A tied head stays gathered until the embedding is done with it. Or the next forward gathers it meanwhile.
        if self.shard.model.tied_embeddings or self.replicas.accumulates:
            embedding_bytes += self.first.state.gathered_bytes
        return Ends(embedding_bytes, self._at_head(live_bytes, live_bytes + self.head_gradient))

    def idle_bytes(self, held: Counted, spare_bytes: float) -> float:
        """The optimizer's flat tensors are larger than any activation's block, and gathers have their own stream."""
        apart_bytes = max(0, self.closing_bytes() + min(0, spare_bytes)) / 2 if self.replicas.pp == 1 else 0
        main_bytes = self._logit_block_bytes() + self._workspace_block_bytes() + apart_bytes
        if self.replicas.zero < 3:
            return main_bytes + self.gradients(self.main)
        # A layer's weights are gathered flat, and then put together in tensors of their own.
        return main_bytes + self.head_gradient + 2 * self.weights(self.main)

    def _norm_bytes(self) -> float:
        """Clipping casts each gradient to fp64 for its norm. A rank's part may hold the whole of the largest."""
        if not self._has_buckets:
            return 0.0
        largest = self.head_gradient / compute_width(self.shard.job)
        if self.shard.framework.stacks_experts and not self.shard.lora_rank:
            largest = max(largest, UP_STACK_SHARE * self.main.totals.parameters.routed_trained)
        return FP64 * min(largest, self._total("trained") / self.copies)

    def closing_bytes(self) -> float:
        job = self.shard.job
        if job.optimizer_offload:
            return super().closing_bytes()
        if self.replicas.zero < 3:
            return max(super().closing_bytes(), self._late_bytes() + self._norm_bytes())
        # ZeRO-3 steps one sub-group at a time, on a flat fp32 copy of its gradients.
        sub_group = min(ZERO3_SUB_GROUP, self._total("trained") / self.copies)
        width = FP32 if job.grad_dtype == "fp32" else FP32 + compute_width(job)
        return max(super().closing_bytes(), width * sub_group)
