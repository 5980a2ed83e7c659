"""One rank's share of a micro-batch, and the operators that every layer is built from."""

from typing import Any, Literal, NamedTuple

from simulator.arithmetic import ceil_div
from simulator.layers.op import Collective, Op
from simulator.spec import Framework, Job, Model

WORD = 2  # bytes of a 16-bit value
FP32 = 4
FP8 = 1
EAGER_PASSES = 3  # a norm or a rotation in plain fp32 tensor operations moves this many times a fused kernel's bytes

Split = Literal["column", "row", "none"]


class Traffic(NamedTuple):
    """An operator's collectives."""

    forward: tuple[Collective, ...] = ()
    backward: tuple[Collective, ...] = ()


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
        return self.micro_batch * ceil_div(self.seq_len, self.cp)

    @property
    def own_tokens(self) -> int:
        """Rows of the residual stream, which sequence parallelism splits."""
        return ceil_div(self.tokens, self.tp) if self.sequence_parallel else self.tokens

    @property
    def hidden_bytes(self) -> int:
        """This rank's part of the residual stream."""
        return WORD * self.own_tokens * self.model.hidden

    @property
    def carried_bytes(self) -> int:
        """What one layer hands to the next."""
        return self.hidden_bytes * self.model.residual_streams

    @property
    def eager_traffic(self) -> int:
        """The traffic of a norm or a rotation, against a fused kernel's."""
        return EAGER_PASSES if self.framework.fp32_norm_input and not self.job.compile else 1

    def trained(self, parameters: float) -> float:
        """How many of these base parameters get a gradient."""
        return 0 if self.frozen or self.lora_rank else parameters

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        split: Split = "none",
        *,
        bias: bool = False,
        saves_input: bool = True,
        low_precision: bool = True,
        **more: Any,
    ) -> Op:
        """A matmul. TP splits a column one's outputs and a row one's inputs; an unsplit one is replicated.

        `saves_input` is false where another operator already saves the same tensor. `low_precision` is false for a
        matrix that neither fp8 nor LoRA touches, such as the router's or the head's.
        """
        rows = self.own_tokens if split == "none" else self.tokens
        exchanged_bytes = WORD * rows * (inputs if split == "column" else outputs)  # the tensor that TP ranks share
        if split == "column":
            outputs = ceil_div(outputs, self.tp)
        elif split == "row":
            inputs = ceil_div(inputs, self.tp)

        weights = inputs * outputs
        if bias:
            weights += outputs
        adapter_weights = self.lora_rank * (inputs + outputs) if low_precision else 0
        trainable = self.trained(weights) + adapter_weights
        fp8 = low_precision and self.job.precision in ("fp8", "nvfp4")

        saved_bytes = 0
        if saves_input and trainable:  # only the weight gradient needs the input
            saved_rows = rows if split == "row" or self.framework.saves_gathered_input else self.own_tokens
            saved_bytes += (FP8 if fp8 else WORD) * saved_rows * inputs
        temp_bytes = WORD * rows * (inputs + outputs)  # the gradients of both
        if split == "column" and self.sequence_parallel:
            temp_bytes += exchanged_bytes  # the input, gathered again

        launches = 1
        if fp8:
            launches += 1  # the cast
        if adapter_weights:
            launches += 2  # two thin matmuls
            saved_bytes += WORD * rows * self.lora_rank  # and what passes between them

        traffic = self._tp_traffic(split, exchanged_bytes, trained=trainable > 0)
        return Op(
            name,
            "matmul",
            flops=2 * rows * (inputs * outputs + adapter_weights),
            moved_bytes=WORD * (rows * (inputs + outputs) + inputs * outputs),
            shape=(rows, outputs, inputs, 1),
            parameters=weights + adapter_weights,
            trainable=trainable,
            saved_bytes=saved_bytes,
            temp_bytes=temp_bytes,
            forward_comm=traffic.forward,
            backward_comm=traffic.backward,
            fp8=fp8,
            launches=launches,
            **more,
        )

    def _tp_traffic(self, split: Split, size_bytes: int, *, trained: bool) -> Traffic:
        """As in Megatron-LM (Shoeybi et al. 2019) and, with sequence parallelism, Korthikanti et al. 2022."""
        if self.tp == 1 or split == "none":
            return Traffic()
        # Even without `overlap_tp`, a weight gradient's matmul can hide the input gradient's traffic.
        hidden_in_backward = self.overlap_tp or (self.framework.async_tp_backward and trained)
        if not self.sequence_parallel:
            if split == "row":
                return Traffic(forward=(Collective("all_reduce", "tp", size_bytes),))
            return Traffic(backward=(Collective("all_reduce", "tp", size_bytes, hidden_in_backward),))

        gather = Collective("all_gather", "tp", size_bytes, self.overlap_tp)
        if split == "row":
            scatter = Collective("reduce_scatter", "tp", size_bytes, self.overlap_tp)
            return Traffic(forward=(scatter,), backward=(gather,))
        scatter = Collective("reduce_scatter", "tp", size_bytes, hidden_in_backward)
        if self.framework.saves_gathered_input or not trained:
            return Traffic(forward=(gather,), backward=(scatter,))
        gather_again = Collective("all_gather", "tp", size_bytes, hidden_in_backward)  # for the weight gradient
        return Traffic(forward=(gather,), backward=(gather_again, scatter))

    def norm(self, name: str, width: int, rows: int | None = None, **more: Any) -> Op:
        """Its weights are replicated over TP."""
        values = (self.own_tokens if rows is None else rows) * width
        weights = 2 * width if self.model.norm == "layernorm" else width  # a scale, and a LayerNorm's bias
        saved_bytes = WORD * values
        if self.eager_traffic > 1:  # it also keeps its input as fp32
            saved_bytes += FP32 * values
        return Op(
            name,
            moved_bytes=2 * WORD * values * self.eager_traffic,
            backward_factor=2,
            parameters=weights,
            trainable=self.trained(weights),
            saved_bytes=saved_bytes,
            temp_bytes=WORD * values,
            **more,
        )

    def residual(self, name: str) -> Op:
        """Dropout, whose mask takes a byte a value, and the sum, which reads two tensors and writes one."""
        mask_bytes = self.hidden_bytes / WORD if self.model.dropout else 0
        return Op(name, moved_bytes=3 * self.hidden_bytes + mask_bytes, saved_bytes=mask_bytes)

    def activation(self, name: str, rows: float, width: int, **more: Any) -> Op:
        tensor_bytes = WORD * rows * width
        inputs = 2 if self.model.gated_mlp else 1
        saved_tensors = inputs
        if self.model.gated_mlp and not (self.framework.fused_activation or self.job.compile):
            saved_tensors += 1  # the activated gate, before it is multiplied
        forward_tensors = inputs + 1
        backward_tensors = 2 * inputs + 1  # the inputs, their gradients, and the output's gradient
        return Op(
            name,
            moved_bytes=forward_tensors * tensor_bytes,
            backward_factor=backward_tensors / forward_tensors,
            saved_bytes=saved_tensors * tensor_bytes,
            temp_bytes=forward_tensors * tensor_bytes,
            **more,
        )
