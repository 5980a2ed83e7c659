"""One rank's share of a micro-batch, and the operators that every layer is built from."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from simulator.arithmetic import ceil_div
from simulator.layers.op import Collective, Op
from simulator.spec import Framework, Job, Model
from simulator.spec.job import LoraTarget

WORD = 2  # bytes of a 16-bit value
FP32 = 4
FP8 = 1
NVFP4 = 0.5 + 1 / 16  # four bits, and an fp8 scale for each 16 values
EAGER_PASSES = 3  # a norm or a rotation in plain fp32 tensor operations moves this many times a fused kernel's bytes
EAGER_NORM_LAUNCHES = 4  # its eight small kernels, each about half of a plain operator's host work
EAGER_NORM_TEMPORARIES = 3  # fp32 tensors that its backward holds at once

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
    def value_bytes(self) -> int:
        """Of one activation."""
        return FP32 if self.job.precision == "fp32" else WORD

    @property
    def matmul_input_bytes(self) -> float:
        """Of one value that a layer's matmul saves, as a rule in the precision that it runs in."""
        job = self.job
        if job.fp8_recipe == "mxfp8" and job.precision == "fp8" and self.framework.mxfp8_saves_16_bits:
            return self.value_bytes
        return {"fp8": FP8, "nvfp4": NVFP4}.get(job.precision, self.value_bytes)

    @property
    def hidden_bytes(self) -> int:
        """This rank's part of the residual stream."""
        return self.value_bytes * self.own_tokens * self.model.hidden

    @property
    def carried_bytes(self) -> int:
        """What one layer hands to the next."""
        return self.hidden_bytes * self.model.residual_streams

    @property
    def is_eager(self) -> bool:
        """Norms and rotations are written in plain fp32 tensor operations, and nothing fuses them."""
        return self.framework.fp32_norm_input and not (self.job.compile or self.job.fused_kernels)

    @property
    def eager_traffic(self) -> int:
        """The traffic of a norm or a rotation, against a fused kernel's."""
        return EAGER_PASSES if self.is_eager else 1

    @property
    def has_fused_activation(self) -> bool:
        job = self.job
        if job.compile or job.fused_kernels:
            return True
        return self.framework.fused_activation if job.fused_activation is None else job.fused_activation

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
        matrices: Mapping[str, float] | None = None,
        **more: Any,
    ) -> Op:
        """A matmul. TP splits a column one's outputs and a row one's inputs; an unsplit one is replicated.

        `saves_input` is false where another operator already saves the same tensor. `low_precision` is false for a
        matrix that neither fp8 nor LoRA touches, such as the router's or the head's. `matrices` names those that it
        stands for, as `lora_targets` does, each with its share of the outputs.
        """
        rows = self.own_tokens if split == "none" else self.tokens
        shared_width = inputs if split == "column" else outputs  # of the tensor that TP ranks share
        exchanged_bytes = self.value_bytes * rows * shared_width
        if split == "column":
            outputs = ceil_div(outputs, self.tp)
        elif split == "row":
            inputs = ceil_div(inputs, self.tp)

        weights = inputs * outputs
        if bias:
            weights += outputs
        adapted = self._adapted(matrices) if low_precision else []
        adapter_weights = sum(self.lora_rank * (inputs + round(share * outputs)) for share in adapted)
        trainable = self.trained(weights) + adapter_weights
        fp8 = low_precision and self.job.is_quantised

        saved_rows = rows if split == "row" or self.framework.saves_gathered_input else self.own_tokens
        saved_bytes = 0.0
        if adapted and self.job.lora_dropout:  # each adapter saves its own dropped input, and the mask
            saved_bytes = len(adapted) * (self.value_bytes + 1) * saved_rows * inputs
        elif saves_input and trainable:  # only the weight gradient needs the input
            saved_bytes = (self.matmul_input_bytes if low_precision else self.value_bytes) * saved_rows * inputs
        saved_bytes += len(adapted) * self.value_bytes * rows * self.lora_rank  # between an adapter's two matmuls
        temp_bytes = self.value_bytes * rows * (inputs + outputs)  # the gradients of both
        if adapted:  # the input has a second gradient, through the adapters
            temp_bytes += self.value_bytes * rows * inputs
        if split == "column" and self.sequence_parallel:
            temp_bytes += exchanged_bytes  # the input, gathered again

        calls = len(matrices) if matrices and self.framework.separate_projections else 1
        launches = calls + 2 * len(adapted)  # an adapter is two thin matmuls

        traffic = self._tp_traffic(split, exchanged_bytes, trained=trainable > 0)
        return Op(
            name,
            "matmul",
            flops=2 * rows * (inputs * outputs + adapter_weights),
            moved_bytes=self.value_bytes * (rows * (inputs + outputs) + inputs * outputs),
            shape=(rows, outputs, inputs, 1),
            parameters=weights + adapter_weights,
            trainable=trainable,
            saved_bytes=saved_bytes,
            temp_bytes=temp_bytes,
            forward_comm=traffic.forward,
            backward_comm=traffic.backward,
            fp8=fp8,
            launches=launches,
            adapters=tuple(adapted),
            **more,
        )

    def _adapted(self, matrices: Mapping[str, float] | None) -> list[float]:
        """The share of a matmul's outputs that each of its LoRA adapters covers."""
        if not self.lora_rank:
            return []
        if matrices is None:  # `lora_targets` has no name for it, so it has an adapter only if all matrices do
            return [1] if set(self.job.lora_targets) == set(get_args(LoraTarget)) else []
        shares = [share for target, share in matrices.items() if target in self.job.lora_targets]
        if shares and not self.framework.separate_projections:
            return [1]
        return shares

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
        saved_width = temp_width = self.value_bytes
        launches = 1
        if self.is_eager and self.model.norm == "rmsnorm":  # a LayerNorm is one kernel everywhere
            saved_width = FP32 + self._eager_norm_output_width() if self.trained(weights) else FP32
            temp_width += EAGER_NORM_TEMPORARIES * FP32
            launches = EAGER_NORM_LAUNCHES
        return Op(
            name,
            moved_bytes=2 * self.value_bytes * values * self.eager_traffic,
            backward_factor=2,
            parameters=weights,
            trainable=self.trained(weights),
            saved_bytes=saved_width * values,
            temp_bytes=temp_width * values,
            launches=launches,
            **more,
        )

    def _eager_norm_output_width(self) -> int:
        """Beside its input as fp32, it saves the normed values for its weight's gradient.

        A Llama casts them to 16 bits before the weight. The families with a second norm, Gemma and OLMo, do so after.
        """
        return FP32 if self.model.post_norms else self.value_bytes

    def residual(self, name: str) -> Op:
        """Dropout, whose mask takes a byte a value, and the sum, which reads two tensors and writes one."""
        mask_bytes = self.hidden_bytes / self.value_bytes if self.model.dropout else 0
        return Op(name, moved_bytes=3 * self.hidden_bytes + mask_bytes, saved_bytes=mask_bytes)

    def activation(self, name: str, rows: float, width: int, **more: Any) -> Op:
        tensor_bytes = self.value_bytes * rows * width
        inputs = 2 if self.model.gated_mlp else 1
        saved_tensors = inputs
        forward_tensors = inputs + 1
        backward_tensors = 2 * inputs + 1  # the inputs, their gradients, and the output's gradient
        temp_tensors = 1 if self.job.fused_kernels else inputs + 1  # Liger writes the gradients over the inputs
        launches = 1
        if self.model.gated_mlp and not self.has_fused_activation:
            saved_tensors += 1  # the activated gate, before it is multiplied
            if self.framework.hugging_face:  # elsewhere the fitted traffic of element-wise kernels covers this
                forward_tensors += 2  # it is written and read
                backward_tensors += 4
                launches += 1
        return Op(
            name,
            moved_bytes=forward_tensors * tensor_bytes,
            backward_factor=backward_tensors / forward_tensors,
            saved_bytes=saved_tensors * tensor_bytes,
            temp_bytes=temp_tensors * tensor_bytes,
            launches=launches,
            **more,
        )
