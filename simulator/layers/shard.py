"""One rank's share of a micro-batch, and the operators that every layer is built from."""

from typing import Any, Literal, NamedTuple

from simulator.layers.op import Collective, Op
from simulator.spec import Framework, Job, Model

WORD = 2  # bytes of a 16-bit value


class Shard(NamedTuple):
    model: Model
    job: Job
    framework: Framework
    seq_len: int
    micro_batch: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sequence_parallel: bool = False
    cp_mode: str = "ring"
    overlap_tp: bool = False
    causal: bool = True
    frozen: bool = False
    lora_rank: int = 0

    @property
    def tokens(self) -> int:
        """Rows of a matmul."""
        return self.micro_batch * -(-self.seq_len // self.cp)

    @property
    def own_tokens(self) -> int:
        """Rows of the residual stream, which sequence parallelism splits."""
        return -(-self.tokens // self.tp) if self.sequence_parallel else self.tokens

    @property
    def hidden_bytes(self) -> int:
        """This rank's part of the residual stream."""
        return WORD * self.own_tokens * self.model.hidden

    @property
    def eager_traffic(self) -> int:
        """A norm or a rotation written as plain fp32 tensor operations makes several passes of twice the bytes."""
        return 3 if self.framework.fp32_norm_input and not self.job.compile else 1

    def trained(self, parameters: float) -> float:
        return 0 if self.frozen or self.lora_rank else parameters

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        split: Literal["column", "row", "none"] = "none",
        *,
        bias: bool = False,
        saves_input: bool = True,
        low_precision: bool = True,
        **more: Any,
    ) -> Op:
        """A matmul. TP splits a column one's outputs and a row one's inputs; an unsplit one is replicated."""
        rows = self.own_tokens if split == "none" else self.tokens
        saved_rows = rows if split == "row" or self.framework.saves_gathered_input else self.own_tokens
        whole_bytes = WORD * rows * (inputs if split == "column" else outputs)
        if split == "column":
            outputs = -(-outputs // self.tp)
        elif split == "row":
            inputs = -(-inputs // self.tp)
        fp8 = low_precision and self.job.precision == "fp8"
        adapter = self.lora_rank * (inputs + outputs) if low_precision else 0
        weights = inputs * outputs + bias * outputs
        trainable = self.trained(weights) + adapter
        # Only the weight gradient needs the input.
        saved = (1 if fp8 else WORD) * saved_rows * inputs if saves_input and trainable else 0
        forward, backward = self._tp_traffic(split, whole_bytes, bool(trainable))
        gathered = whole_bytes if split == "column" and self.sequence_parallel else 0
        return Op(
            name,
            "matmul",
            flops=2 * rows * (inputs * outputs + adapter),
            moved_bytes=WORD * (rows * (inputs + outputs) + inputs * outputs),
            shape=(rows, outputs, inputs, 1),
            parameters=weights + adapter,
            trainable=trainable,
            saved_bytes=saved + WORD * rows * self.lora_rank * bool(adapter),
            temp_bytes=WORD * rows * (inputs + outputs) + gathered,
            forward_comm=forward,
            backward_comm=backward,
            fp8=fp8,
            launches=1 + fp8 + 2 * bool(adapter),
            **more,
        )

    def _tp_traffic(self, split: str, size: int, trained: bool) -> tuple[tuple[Collective, ...], ...]:
        if self.tp == 1 or split == "none":
            return (), ()
        hidden_in_backward = self.overlap_tp or (self.framework.async_tp_backward and trained)
        if not self.sequence_parallel:
            if split == "row":
                return (Collective("all_reduce", "tp", size),), ()
            return (), (Collective("all_reduce", "tp", size, hidden_in_backward),)
        gather = Collective("all_gather", "tp", size, self.overlap_tp)
        if split == "row":
            return (Collective("reduce_scatter", "tp", size, self.overlap_tp),), (gather,)
        scatter = Collective("reduce_scatter", "tp", size, hidden_in_backward)
        if self.framework.saves_gathered_input or not trained:
            return (gather,), (scatter,)
        return (gather,), (Collective("all_gather", "tp", size, hidden_in_backward), scatter)

    def norm(self, name: str, width: int, rows: int | None = None, **more: Any) -> Op:
        """Its weights are replicated over TP."""
        size = WORD * (self.own_tokens if rows is None else rows) * width
        weights = width * (2 if self.model.norm == "layernorm" else 1)
        return Op(
            name,
            moved_bytes=2 * size * self.eager_traffic,
            backward_factor=2,
            parameters=weights,
            trainable=self.trained(weights),
            saved_bytes=size * (3 if self.eager_traffic > 1 else 1),
            temp_bytes=size,
            **more,
        )

    def residual(self, name: str) -> Op:
        """Dropout, whose mask takes a byte a value, and the sum."""
        mask = self.hidden_bytes / WORD if self.model.dropout else 0
        return Op(name, moved_bytes=3 * self.hidden_bytes + mask, saved_bytes=mask)

    def activation(self, name: str, rows: float, width: int, **more: Any) -> Op:
        size = WORD * rows * width
        inputs = 2 if self.model.gated_mlp else 1
        middle = self.model.gated_mlp and not (self.framework.fused_activation or self.job.compile)
        return Op(
            name,
            moved_bytes=(inputs + 1) * size,
            backward_factor=(2 * inputs + 1) / (inputs + 1),
            saved_bytes=(inputs + middle) * size,
            temp_bytes=(inputs + 1) * size,
            **more,
        )
