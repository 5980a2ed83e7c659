"""Tells why memory ran out: the plan filled the device, another process did, or it was the host's."""

import re
from typing import NamedTuple

from planner.evidence.records import SpoiltRunError
from simulator.spec import GIB

# PyTorch's allocator, which only ever speaks of the device.
_ALLOCATOR = r"(?:CUDA|HIP|NPU|XPU) out of memory|torch\.(?:\w+\.)?OutOfMemoryError"
# The runtime's or the driver's error, as PyTorch, Triton, Transformer Engine, NCCL and RCCL pass it on.
_RUNTIME = (
    r"(?:CUDA|HIP|NPU|XPU)(?: driver)? [Ee]rror: out of memory|Triton Error \[\w+\]: .{0,30}out of memory"
    r"|(?:Cuda|HIP) failure:? (?:2 )?'out of memory'|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|hipErrorOutOfMemory"
)
# NCCL, cuBLAS and their kin, and Ascend's CANN. They say so whatever made the allocation fail.
_LIBRARY = r"Failed to CUDA [cm]alloc|(?:CU|HIP)(?:BLAS|SOLVER)_STATUS_ALLOC_FAILED|\bEL0004\b"
OUT_OF_MEMORY = f"(?P<allocator>{_ALLOCATOR})|(?P<runtime>{_RUNTIME})|(?P<library>{_LIBRARY})"
# After one of these, every call fails, allocations included.
_BROKEN_CONTEXT = re.compile(r"illegal (?:memory access|instruction)|device-side assert|unspecified launch failure")
# For page-locked host memory, the runtime gives the same error as for the device's.
_PINNED = re.compile(r"Failed to CUDA host alloc|Error in pin memory thread|Malloc pin memory failed")
_HOST = re.compile(
    r"oom[-_]kill|[Oo]ut of memory: Kill|task \d+: Out Of Memory|DefaultCPUAllocator: can't allocate memory"
    r"|Failed to malloc \d+ bytes|\[Errno 12\] Cannot allocate memory|(?<![\w.])MemoryError\b"
)
_TAKEN = re.compile(r"device\(s\) is/are busy or unavailable|devices are busy or unavailable")  # in exclusive mode
# A line without any of these needs no closer look. Logs can be gigabytes long.
_HINT = re.compile(r"emory|EMORY|alloc|ALLOC|EL0004|oom.kill|illegal|-side assert|launch failure|busy or")

_SIZE = r"(\d{1,12}(?:\.\d+)? (?:bytes|[KMG]iB))"
_UNIT_GIB = {"bytes": 1 / GIB, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1.0}
# Each as PyTorch words it from 2.1 on (which at first misspelt "capacity"), and then as older ones and torch_npu do.
_REQUESTED = re.compile(rf"[Tt]ried to allocate {_SIZE}")
_CAPACITY = re.compile(rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity")
_FREE = re.compile(rf"{_SIZE} is free|{_SIZE} free")
_POOL = re.compile(rf"{_SIZE} is allocated by PyTorch|{_SIZE} is reserved by PyTorch|{_SIZE} reserved in total")
_THIS_PROCESS = re.compile(rf"this process has {_SIZE} memory in use")
_OTHER_PROCESS = re.compile(rf"Process \d+ has {_SIZE} memory in use")

LARGEST_CONTEXT_GIB = 1.5  # a process that holds no more is taken for another rank, which only touched this device
MOST_OUTSIDE_POOL = 0.15  # of the device: what a process may hold beside PyTorch's pool, where the error does not say
LEAST_FOREIGN_SHARE = 0.1  # of the device; less may be the driver's own, or contexts that a container does not list
DEVICE_IN_USE = "the device was in use"
HOST_RAN_OUT = "the host, not the device, ran out of memory"


class _Occupancy(NamedTuple):
    """A device at the moment when an allocation failed."""

    capacity_gib: float
    own_gib: float  # at most
    foreign_gib: float  # at least
    lacking_gib: float  # what the allocation asked for beyond the free memory

    @property
    def is_crowded(self) -> bool:
        """Whether others held much of it, and the allocation would have succeeded without them."""
        return self.foreign_gib > max(LEAST_FOREIGN_SHARE * self.capacity_gib, self.lacking_gib)


class MemoryErrors:
    """Those of one run. Its ranks may each report another, and the most telling one counts."""

    def __init__(self) -> None:
        self._reporters: set[str | None] = set()  # the groups of OUT_OF_MEMORY
        self._signs: set[re.Pattern[str]] = set()
        self._crowded: _Occupancy | None = None
        self._filled_a_device = False  # by the allocator's own figures

    def __bool__(self) -> bool:
        return self.ran_out or self.other_cause is not None

    def feed(self, line: str) -> None:
        if not _HINT.search(line):
            return
        self._signs.update(sign for sign in (_BROKEN_CONTEXT, _PINNED, _HOST, _TAKEN) if sign.search(line))
        self._reporters.update(error.lastgroup for error in re.finditer(OUT_OF_MEMORY, line))
        for message in line.split(" out of memory. ")[1:]:  # several ranks may write to one line
            occupancy = _occupancy(message)
            if occupancy and occupancy.is_crowded:
                self._crowded = occupancy
            elif occupancy:
                self._filled_a_device = True

    @property
    def ran_out(self) -> bool:
        """Whether the plan needed more than a device has."""
        if self._filled_a_device:
            return True
        if self._crowded:
            return False
        if "allocator" in self._reporters:
            return True
        if _PINNED in self._signs:
            return False
        return "runtime" in self._reporters or ("library" in self._reporters and _BROKEN_CONTEXT not in self._signs)

    @property
    def device_in_use(self) -> str | None:
        """In words, if the run failed for that."""
        if self.ran_out:
            return None
        if device := self._crowded:
            return (
                f"{DEVICE_IN_USE}: other processes held {device.foreign_gib:.1f} of its {device.capacity_gib:.1f} GiB, "
                f"and this one ran out at {device.own_gib:.1f} or less"
            )
        return f"{DEVICE_IN_USE}: CUDA calls it busy or unavailable" if _TAKEN in self._signs else None

    @property
    def host_ran_out(self) -> bool:
        return not self.ran_out and bool(self._signs & {_HOST, _PINNED})

    @property
    def other_cause(self) -> str | None:
        """Of a failure that says nothing of the plan's memory on a device."""
        return self.device_in_use or (HOST_RAN_OUT if self.host_ran_out else None)

    def check(self, *, has_timed_steps: bool) -> None:
        """Refuses a run that is no evidence. Steps on a shared device are none; those before a host's failure are."""
        if self.device_in_use or (self.host_ran_out and not has_timed_steps):
            raise SpoiltRunError(self.other_cause)


def _occupancy(message: str) -> _Occupancy | None:
    """None if the message lacks the figures."""
    requested, capacity, free, pool = (_sizes_gib(part, message) for part in (_REQUESTED, _CAPACITY, _FREE, _POOL))
    if not (requested and capacity and free and pool):
        return None
    listed_gib = sorted(_sizes_gib(_OTHER_PROCESS, message))
    most_own_gib = sum(pool) + MOST_OUTSIDE_POOL * capacity[0]
    # In a container, PyTorch does not know its own pid among the driver's, and lists itself like any other process.
    could_be_own = [gib for gib in listed_gib if sum(pool) <= gib <= most_own_gib]
    if stated := _sizes_gib(_THIS_PROCESS, message):
        own_gib = stated[0]
    elif could_be_own:
        own_gib = could_be_own[0]
        listed_gib.remove(own_gib)
    else:
        own_gib = most_own_gib
    contexts_gib = sum(gib for gib in listed_gib if gib <= LARGEST_CONTEXT_GIB)
    foreign_gib = capacity[0] - free[0] - own_gib - contexts_gib
    return _Occupancy(capacity[0], own_gib, foreign_gib, lacking_gib=requested[0] - free[0])


def _sizes_gib(pattern: re.Pattern[str], message: str) -> list[float]:
    sizes = (found[found.lastindex or 0].split() for found in pattern.finditer(message))
    return [float(number) * _UNIT_GIB[unit] for number, unit in sizes]
