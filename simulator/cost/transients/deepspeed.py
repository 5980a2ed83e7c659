"""DeepSpeed's ZeRO."""

from simulator.cost.state import compute_width
from simulator.cost.transients.base import Autograd, Counted, Ends, Priced
from simulator.layers.shard import FP32

# DeepSpeed's defaults, in parameters.
ZERO3_LIVE_PARAMETERS = 1e9
ZERO3_SUB_GROUP = 1e9
ZERO_BUCKET = 5e8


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
        return max(live_bytes, self.weights(self.main))

    def lasting_bytes(self) -> float:
        job = self.shard.job
        zero = self.replicas.zero
        if zero == 0 or (zero == 1 and job.precision == "bf16" and job.grad_dtype == "fp32"):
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
        if self.shard.model.tied_embeddings:  # the head's matrix stays gathered until the embedding is done with it
            embedding_bytes += self.first.state.gathered_bytes
        return Ends(embedding_bytes, self._at_head(live_bytes, live_bytes + self.head_gradient))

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
