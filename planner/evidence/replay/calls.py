"""What every format of collective log is read into."""

from typing import Any, NamedTuple

# By NCCL's number for the type.
TYPE_NAMES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "fp16", "fp32", "fp64", "bf16", "e4m3", "e5m2")
TYPE_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
REDUCTIONS = ("sum", "product", "max", "min", "average", "custom")
MAX_COUNT = 2**48

# By the logged name in lower case, since forks differ in their capitals.
KINDS = {
    "allreduce": "all_reduce",
    "allreducewithbias": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoallv": "all_to_all_v",
    "broadcast": "broadcast",
    "bcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "recv": "recv",
}
PAIRED = ("send", "recv")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter", *PAIRED)
_GROWS_IN_OUTPUT = ("all_gather", "all_to_all", "gather")
_GROWS_IN_INPUT = ("reduce_scatter", "all_to_all", "scatter")

Process = tuple[str, str]  # host and pid
Buffer = tuple[str | int, int]  # an address, or a token that stands for one, and its bytes


class Call(NamedTuple):
    """All that ranks must agree on. Fields that a kind ignores are zero."""

    kind: str
    elements: int
    datatype: int
    reduction: int
    root: int  # the peer of a send or a receive
    sent: tuple[int, ...] = ()  # elements for each peer, in an uneven all-to-all
    received: tuple[int, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields that its kind uses, with names in place of NCCL's numbers."""
        sizes = {"sent": self.sent, "received": self.received} if self.sent else {"elements": self.elements}
        data: dict[str, Any] = {"kind": self.kind, **sizes, "datatype": TYPE_NAMES[self.datatype]}
        if self.kind in REDUCING:
            data["reduction"] = REDUCTIONS[self.reduction]
        if self.kind in ROOTED:
            data["peer" if self.kind in PAIRED else "root"] = self.root
        return data

    def size_bytes(self, ranks: int) -> int:
        """As nccl-tests counts it."""
        return max(self.buffer_bytes(ranks)) if self.kind != "all_to_all_v" else self.buffer_bytes(ranks)[0]

    def buffer_bytes(self, ranks: int) -> tuple[int, int]:
        """Of the input and of the output."""
        width = TYPE_BYTES[self.datatype]
        if self.kind == "all_to_all_v":
            return width * sum(self.sent), width * sum(self.received)
        own = width * self.elements
        return own * (ranks if self.kind in _GROWS_IN_INPUT else 1), own * (
            ranks if self.kind in _GROWS_IN_OUTPUT else 1
        )


def checked_call(
    kind: str, ranks: int, elements: int, datatype: int, reduction: int, root: int, *counts: tuple[int, ...]
) -> Call | None:
    """None if the numbers make no sense."""
    root = root if kind in ROOTED else 0
    uneven = kind == "all_to_all_v"
    if not (0 <= datatype < len(TYPE_BYTES) and 0 <= root < ranks and (uneven or 0 <= elements < MAX_COUNT)):
        return None
    if uneven and (len(counts) != 2 or any(len(own) != ranks or max(own) >= MAX_COUNT for own in counts)):
        return None
    reduction = (reduction if 0 <= reduction < len(REDUCTIONS) else len(REDUCTIONS) - 1) if kind in REDUCING else 0
    return Call(kind, 0 if uneven else elements, datatype, reduction, root, *(counts if uneven else ()))
