"""Allocations as a PyTorch memory snapshot, for pytorch.org/memory_viz and `torch.cuda._memory_viz`."""

import pickle
from bisect import bisect_left
from typing import IO, Any

BASE_ADDRESS = 2**40  # any but 0, which reads as a null pointer
Frames = list[dict[str, object]]


class Heap:
    """First fit in one growing range, so that freed addresses are used again."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._holes: list[tuple[int, int]] = []  # start and end, in order

    def take(self, size: int) -> int:
        for index, (start, end) in enumerate(self._holes):
            if end - start >= size or end == self.size_bytes:
                self._holes[index : index + 1] = [(start + size, end)] if end - start > size else []
                break
        else:
            start = self.size_bytes
        self.size_bytes = max(self.size_bytes, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        holes = self._holes
        end = start + size
        low = high = bisect_left(holes, (start, end))
        if low and holes[low - 1][1] == start:
            low -= 1
            start = holes[low][0]
        if high < len(holes) and holes[high][0] == end:
            end = holes[high][1]
            high += 1
        holes[low:high] = [(start, end)]


def frames(*stack: str) -> Frames:
    """From the innermost level outwards."""
    return [{"filename": "simulated", "line": 0, "name": name} for name in stack]


class RankHistory:
    """One rank's history. Its static blocks are all that is left at the end."""

    def __init__(self, rank: str, static_bytes: dict[str, int]) -> None:
        self._heap = Heap()
        self._frames = frames(rank)
        self._events: list[dict[str, Any]] = []
        self._static = []
        for kind, size in static_bytes.items():
            if size:
                stack = frames(kind, rank)
                self._static.append(
                    _block(self.allocate(size, 0, kind, stack)["addr"], size, "active_allocated", stack)
                )

    def allocate(self, size: int, time_us: float, category: str, stack: Frames) -> dict[str, Any]:
        """Returns what `free` takes."""
        event = _event("alloc", BASE_ADDRESS + self._heap.take(size), size, time_us, category, stack)
        self._events.append(event)
        return event

    def free(self, allocation: dict[str, Any], time_us: float) -> None:
        self._heap.give_back(allocation["addr"] - BASE_ADDRESS, allocation["size"])
        for action in ("free_requested", "free_completed"):
            self._events.append({**allocation, "action": action, "time_us": int(time_us)})

    def trace(self) -> list[dict[str, Any]]:
        # The viewer needs one event of the category "unknown".
        return [_event("segment_alloc", BASE_ADDRESS, self._heap.size_bytes, 0, "unknown", self._frames), *self._events]

    def segment(self, device: int) -> dict[str, Any]:
        total = self._heap.size_bytes
        held = sum(block["size"] for block in self._static)
        rest = [_block(BASE_ADDRESS + held, total - held, "inactive", [])] if total > held else []
        return {
            "device": device,
            "address": BASE_ADDRESS,
            "total_size": total,
            **dict.fromkeys(("allocated_size", "active_size", "requested_size"), held),
            "stream": 0,
            "segment_type": "large",
            "segment_pool_id": (0, 0),
            "is_expandable": False,
            "frames": self._frames,
            "blocks": self._static + rest,
        }


def _event(action: str, address: int, size: int, time_us: float, category: str, stack: Frames) -> dict[str, Any]:
    return {
        "action": action,
        "addr": address,
        "size": size,
        "stream": 0,
        "time_us": int(time_us),
        "category": category,
        "frames": stack,
    }


def _block(address: int, size: int, state: str, stack: Frames) -> dict[str, Any]:
    requested = 0 if state == "inactive" else size
    return {"address": address, "size": size, "requested_size": requested, "state": state, "frames": stack}


def write_snapshot(file: IO[bytes], devices: list[RankHistory]) -> None:
    segments = [device.segment(index) for index, device in enumerate(devices)]
    # The viewer reads no later protocol.
    pickle.dump({"segments": segments, "device_traces": [device.trace() for device in devices]}, file, protocol=4)
