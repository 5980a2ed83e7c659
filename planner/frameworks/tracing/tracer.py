"""Logs each storage that a step makes and frees, while its tensors are fake: they have shapes, but no data."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from planner.frameworks.tracing import kernels
from planner.frameworks.tracing.records import Alive, Event, Trace

OUTSIDE_BACKWARD = -1  # autograd's number for no graph task


class _Origin(NamedTuple):
    phase: str
    maker: str
    shape: str


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.phase = "set-up"  # the step sets it to forward or optimizer; a backward is noticed here
        self.modules: list[str] = []  # the classes of those that are running
        self.stand_ins: set[str] = set()
        self._paused = False
        self._checks_pass = False
        self._events: list[Event] = []
        self._origins: list[_Origin] = []  # by the storage's number
        self._numbers: dict[int, int | None] = {}  # by the storage's id; None while FSDP has emptied it
        self._sizes: dict[int, int] = {}  # of the live storages, by number
        self._streams: dict[Any, int] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is made meanwhile would not be on the device."""
        was_paused = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = was_paused

    @contextmanager
    def passing_checks(self) -> Iterator[None]:
        """A test of a tensor's values is true meanwhile. Otherwise it is false, as most tests look for an overflow."""
        self._checks_pass = True
        try:
            yield
        finally:
            self._checks_pass = False

    @contextmanager
    def real_tensors(self) -> Iterator[None]:
        """For imports and bookkeeping that read their tensors' values."""
        with _disable_current_modes():
            yield

    def forget_set_up(self) -> None:
        """Keep only what the set-up left alive, as if the weights had been created shard by shard."""
        gc.collect()
        self._events = [event for event in self._events if event.storage in self._sizes]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented  # a wrapper, such as DTensor: the operators on what it wraps come here next
        if func is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # its fake kernel copies, and the real one does not
        if func is torch.ops.aten._local_scalar_dense.default and _has_no_value(args[0]):
            return self._checks_pass if args[0].dtype == torch.bool else _harmless_number(args[0].dtype)
        if func is torch.ops.aten.equal.default:
            return True
        kernel = kernels.grouped_matmul if func is torch.ops.aten._grouped_mm.default else func
        result = kernel(*args, **(kwargs or {}))
        if not self._paused and func.namespace != "prim":
            for leaf in [result] if isinstance(result, torch.Tensor) else tree_leaves(result):
                self._note(leaf, func.overloadpacket.__name__)
        return result

    def _note(self, tensor: Any, operator: str) -> None:
        if isinstance(tensor, DTensor):
            tensor = tensor._local_tensor
        if not isinstance(tensor, FakeTensor) or tensor.device.type == "meta":
            return
        storage = tensor.untyped_storage()
        if is_weightless(tensor):
            return
        if id(storage) not in self._numbers:
            self._numbers[id(storage)] = None
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
        number = self._numbers[id(storage)]
        if storage.nbytes() != (0 if number is None else self._sizes[number]):
            shape = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            self._allocate(storage, " ".join([*self.modules[-1:], operator]), shape)

    def resized(self, storage: Any) -> None:
        """FSDP frees and refills gathered weights by resizing their storage, which no operator shows."""
        if id(storage) in self._numbers:
            self._allocate(storage, "gathered weights", "")

    def _allocate(self, storage: Any, maker: str, shape: str) -> None:
        self._release(id(storage))
        if not storage.nbytes():
            return
        in_backward = torch._C._current_graph_task_id() != OUTSIDE_BACKWARD
        number = len(self._origins)
        self._origins.append(_Origin("backward" if in_backward else self.phase, maker, shape))
        self._numbers[id(storage)] = number
        self._sizes[number] = storage.nbytes()
        stream = self._streams.setdefault(torch.cpu.current_stream(), len(self._streams))
        self._events.append(Event(number, storage.nbytes(), stream))

    def _release(self, key: int) -> None:
        if (number := self._numbers[key]) is not None:
            self._numbers[key] = None
            del self._sizes[number]
            self._events.append(Event(number, 0, 0))

    def _forget(self, key: int) -> None:
        self._release(key)
        del self._numbers[key]

    def result(self) -> Trace:
        events = list(self._events)
        at_peak = _alive_after(events[: _peak_index(events) + 1])
        counts: Counter[_Origin] = Counter()
        sizes: Counter[_Origin] = Counter()
        for number, size_bytes in at_peak.items():
            counts[self._origins[number]] += 1
            sizes[self._origins[number]] += size_bytes
        alive = [
            Alive(phase=origin.phase, origin=origin.maker, shape=origin.shape, count=counts[origin], size_bytes=size)
            for origin, size in sizes.most_common()
        ]
        peak_phase = self._origins[max(at_peak)].phase
        return Trace(events=events, peak_phase=peak_phase, alive=alive, stand_ins=sorted(self.stand_ins))


def mark_weightless(tensor: Any) -> Any:
    """Neither this tensor nor its views count, as the real one would have no memory behind it."""
    tensor.untyped_storage().is_weightless = True
    return tensor


def is_weightless(tensor: Any) -> bool:
    return hasattr(tensor.untyped_storage(), "is_weightless")


def _has_no_value(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def _harmless_number(dtype: Any) -> float | int:
    """The answer to `.item()`: a norm is 1, and a count is not 0."""
    return 1.0 if dtype.is_floating_point else 1


def _peak_index(events: list[Event]) -> int:
    sizes: dict[int, int] = {}
    total = highest = highest_at = 0
    for index, event in enumerate(events):
        total += event.size_bytes - sizes.get(event.storage, 0)
        sizes[event.storage] = event.size_bytes
        if total > highest:
            highest = total
            highest_at = index
    return highest_at


def _alive_after(events: list[Event]) -> dict[int, int]:
    sizes = {event.storage: event.size_bytes for event in events}
    return {number: size for number, size in sizes.items() if size}
