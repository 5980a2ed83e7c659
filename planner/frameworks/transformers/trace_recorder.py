"""Watches one forward pass of a Hugging Face model on fake tensors, and notes what each of its layers does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from transformers.pytorch_utils import Conv1D

from planner.frameworks.tracing import kernels
from simulator.spec.traced import TracedAttention, TracedMatrix

LINEAR_MODULES = (torch.nn.Linear, Conv1D)  # GPT-2 and its relatives call theirs a Conv1D


@dataclass
class LayerRecord:
    """Totals of the whole pass, for all that is neither a matrix nor attention."""

    matrices: list[TracedMatrix] = field(default_factory=list)
    attention: list[TracedAttention] = field(default_factory=list)
    launches: int = 0
    flops: float = 0
    moved_bytes: float = 0
    # Storages by their identity. The tensors are kept, so that no identity is used twice.
    saved: dict[int, Any] = field(default_factory=dict)
    linear_inputs: list[int | None] = field(default_factory=list)  # one for each matrix; None for experts

    @property
    def saved_bytes(self) -> float:
        return float(sum(tensor.untyped_storage().nbytes() for tensor in self.saved.values()))

    def finished_matrices(self) -> tuple[TracedMatrix, ...]:
        """The first linear layer to read a tensor pays for keeping it, unless the rest of the layer does."""
        kept: set[int | None] = {None, *self.saved}
        matrices = []
        for matrix, storage in zip(self.matrices, self.linear_inputs, strict=True):
            matrices.append(matrix.replace(saves_input=storage not in kept))
            kept.add(storage)
        return tuple(matrices)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, model: Any, layers: list[Any], tokens: int) -> None:
        super().__init__()
        self.records = [LayerRecord() for _ in layers]
        self._layers = layers
        self._tokens = tokens
        self._current: LayerRecord | None = None
        self._in_linear = False
        self._weights = {_storage(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._held: list[Any] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, record in zip(self._layers, self.records, strict=True):
                for handle in self._hooks(layer, record):
                    stack.callback(handle.remove)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._on_save, lambda tensor: tensor))
            stack.enter_context(self)
            yield

    def _hooks(self, layer: Any, record: LayerRecord) -> Iterator[Any]:
        yield layer.register_forward_pre_hook(lambda *_: setattr(self, "_current", record))
        yield layer.register_forward_hook(lambda *_: setattr(self, "_current", None))
        for path, module in layer.named_modules():
            # A subclass may do anything in its forward, so it counts among the rest.
            if type(module) in LINEAR_MODULES:
                name = path.rpartition(".")[2]
                yield module.register_forward_pre_hook(
                    lambda own, inputs, name=name: self._on_linear(name, own, *inputs)
                )
                yield module.register_forward_hook(lambda *_: setattr(self, "_in_linear", False))

    def _on_linear(self, name: str, module: Any, hidden: Any) -> None:
        assert self._current is not None
        self._in_linear = True
        inputs = hidden.shape[-1]
        matrix = TracedMatrix(
            name=name,
            inputs=inputs,
            outputs=module.weight.numel() // inputs,
            bias=module.bias is not None,
            rows_per_token=hidden.numel() / inputs / self._tokens,
        )
        self._current.matrices.append(matrix)
        self._current.linear_inputs.append(_storage(hidden))
        self._held.append(hidden)

    def on_attention(self, module: Any, query: Any, key: Any, value: Any, *_: Any, **settings: Any) -> tuple[Any, None]:
        """Stands in for transformers' flash attention. Tensors are by batch, head, token and width."""
        if self._current is not None:
            call = TracedAttention(
                heads=query.shape[1],
                kv_heads=key.shape[1],
                qk_dim=query.shape[-1],
                v_dim=value.shape[-1],
                window=settings.get("sliding_window") or 0,
            )
            self._current.attention.append(call)
        return kernels.attention(query, key, value).transpose(1, 2), None

    def _on_save(self, tensor: Any) -> Any:
        if self._current is not None and not self._in_linear and _storage(tensor) not in self._weights:
            self._current.saved[_storage(tensor)] = tensor
        return tensor

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self._current is not None and not self._in_linear and function is not kernels.FLASH_ATTENTION:
            self._count(self._current, function, args, kwargs, result)
        return result

    def _count(self, record: LayerRecord, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if function.is_view or not outputs or function is torch.ops.aten._unsafe_view.default:
            return  # no kernel runs
        if function.overloadpacket is torch.ops.aten._grouped_mm:
            rows, weights = args[:2]
            experts, inputs, outputs_width = weights.shape
            grouped = TracedMatrix(
                name="experts",
                inputs=inputs,
                outputs=outputs_width,
                experts=experts,
                rows_per_token=len(rows) / self._tokens,
            )
            record.matrices.append(grouped)
            record.linear_inputs.append(None)
            return
        record.launches += 1
        activations = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for tensor in (*activations, *outputs):
            if _storage(tensor) not in self._weights:  # a broadcast tensor is read only once
                record.moved_bytes += min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
        if count_flops := flop_registry.get(function.overloadpacket):
            record.flops += count_flops(*args, **kwargs, out_val=result)
