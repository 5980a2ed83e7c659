"""Stand-ins for GPU kernels. Each makes and saves the tensors that the real one does, and computes nothing."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

_LIBRARY = torch.library.Library("planner", "DEF")
_LIBRARY.define("flash_attention(Tensor query, Tensor key, Tensor value) -> (Tensor, Tensor)")


def _flash_forward(query: Any, key: Any, value: Any) -> tuple[Any, Any]:
    """The shapes are batch, heads, tokens, width. In memory the output has its tokens ahead of its heads."""
    batch, heads, tokens, _ = query.shape
    output = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
    return output, query.new_empty(batch, heads, tokens, dtype=torch.float32)


def _flash_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.set_materialize_grads(False)


def _flash_backward(ctx: Any, *_: Any) -> tuple[Any, ...]:
    """FlashAttention-2 sums the queries' gradient in fp32, and those of shared KV heads from one for each head."""
    query, key, value, *_saved = ctx.saved_tensors
    gradients = tuple(torch.empty_like(tensor) for tensor in (query, key, value))
    workspace = [torch.empty_like(query, dtype=torch.float32)]
    if key.shape[1] < query.shape[1]:
        workspace += [tensor.new_empty(query.shape[0], query.shape[1], *tensor.shape[2:]) for tensor in (key, value)]
    return gradients


torch.library.register_fake("planner::flash_attention", _flash_forward, lib=_LIBRARY)
torch.library.register_autograd("planner::flash_attention", _flash_backward, setup_context=_flash_save, lib=_LIBRARY)
FLASH_ATTENTION = torch.ops.planner.flash_attention.default


def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    if isinstance(query, DTensor):  # under TP each rank attends with its own heads
        output = attention(query.to_local(), key.to_local(), value.to_local())
        return DTensor.from_local(output, query.device_mesh, query.placements, run_check=False)
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    return FLASH_ATTENTION(query, key, value)[0]


def grouped_matmul(left: Any, right: Any, *options: Any, **named_options: Any) -> Any:
    """The real kernel also takes fp16 and fp32. Torch's fake one takes only bf16, so it is asked just for the shape."""
    like = [torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.bfloat16) for tensor in (left, right)]
    return torch.ops.aten._grouped_mm.default(*like, *options, **named_options).to(left.dtype)


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    """On a GPU torch's RMSNorm is one kernel, which saves its input and one float for each row."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any) -> Any:
        ctx.save_for_backward(hidden, weight, torch.empty_like(hidden[..., :1], dtype=torch.float32))
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any]:
        hidden, weight, _ = ctx.saved_tensors
        return torch.empty_like(hidden), torch.empty_like(weight)


class _CompiledLoss(torch.autograd.Function):  # type: ignore[misc]
    """Compiled, the cross-entropy saves the 16-bit logits and their row sums, and writes one 16-bit gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Any) -> Any:
        ctx.save_for_backward(logits, logits.new_empty(logits.shape[:-1], dtype=torch.float32))
        return logits.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return torch.empty_like(ctx.saved_tensors[0])


class _GatedActivation(torch.autograd.Function):  # type: ignore[misc]
    """Fused, it saves only its input, whose last axis but one holds the gate and the linear half."""

    @staticmethod
    def forward(ctx: Any, gate_up: Any) -> Any:
        ctx.save_for_backward(gate_up)
        return gate_up.new_empty(*gate_up.shape[:-2], gate_up.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return torch.empty_like(ctx.saved_tensors[0])


def gated_activation(gate_up: Any) -> Any:
    return _GatedActivation.apply(gate_up)


def compiled_loss(logits: Any) -> Any:
    return _CompiledLoss.apply(logits)


def _dropout(tensor: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A GPU keeps a mask of one byte an element, and a CPU one of the tensor's own type."""
    return torch.native_dropout(tensor, p, True)[0] if training and p else tensor


def _count_in_bins(tensor: Any, bins: int, **_: Any) -> Any:
    """Only a GPU's histogram takes integers."""
    return tensor.new_empty(bins)


def install() -> None:
    torch.histc = _count_in_bins
    torch.nn.functional.scaled_dot_product_attention = attention
    torch.nn.functional.dropout = _dropout
    torch.nn.RMSNorm.forward = lambda norm, hidden: _RmsNorm.apply(hidden, norm.weight)
