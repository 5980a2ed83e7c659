"""Makes this process look like one rank of a job on GPUs. The patches are for good, and some touch private functions.

The tensors are fake CPU tensors, because fake CUDA tensors abort a CPU build of torch. So wherever a CPU's kernel saves
other tensors than a GPU's, `kernels` stands in.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore

from planner.frameworks.tracing import kernels
from planner.frameworks.tracing.tracer import Tracer
from simulator.errors import InputError
from simulator.layers.counts import count_parameters
from simulator.spec import Model

PARAMETER_TOLERANCE = 1e-3  # more is another architecture, and less a few biases or norms


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function by `around`, which gets the original ahead of its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def require_same_parameters(built: Any, planned: Model, family: str) -> None:
    """A plan keeps a shape and no class, so the class is a guess, which the count of its parameters checks."""
    count = sum(parameter.numel() for parameter in built.parameters())
    wanted = count_parameters(planned).parameters
    if abs(count - wanted) > PARAMETER_TOLERANCE * wanted:
        raise InputError(f"the nearest model, {family}, has {count:,} parameters and not {wanted:,}")


def _with_real_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with unset_fake_temporarily():
        return original(*args, **kwargs)


def _convert_in_place(module: Any, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
    """`Module._apply`, which is behind `.to()`. The original swaps tensors, and fake ones cannot be swapped."""
    with torch.no_grad():
        for parameter in module.parameters(recurse):
            if (converted := convert(parameter)) is not parameter:
                parameter.data = converted
    return module


@contextmanager
def fake_rank(rank: int, world_size: int) -> Iterator[Tracer]:
    tracer = Tracer()

    def resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
        original(storage, size)
        tracer.resized(storage)
        return storage

    def untraced(original: Callable[..., Any], *args: Any) -> Any:
        with tracer.paused():
            return original(*args)

    def call_module(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        tracer.modules.append(type(module).__name__)
        try:
            return original(module, *args, **kwargs)
        finally:
            tracer.modules.pop()

    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    wrap(torch.UntypedStorage, "resize_", resize)
    wrap(ShardingPropagator, "_propagate_tensor_meta_non_cached", untraced)  # it infers shapes on unsharded fakes
    wrap(DeviceMesh, "__init__", _with_real_tensors)  # a mesh reads the values of its ranks
    wrap(torch.nn.Module, "_call_impl", call_module)
    torch.nn.Module._apply = _convert_in_place
    kernels.install()
    with FakeTensorMode(allow_non_fake_inputs=True), tracer:
        yield tracer
