"""Ways of dealing layers to pipeline stages that several formats share. Stages are in model order.

A split that does not work out is unknown rather than an error, so that the rest of the file can still be used.
"""

from collections.abc import Sequence

from planner.inputs.reading import Unknown
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS


def stage_count(pp: int, vpp: int) -> int:
    if pp * vpp > MAX_LAYERS:
        raise InputError(f"pp x vpp is {pp * vpp} stages, above the limit of {MAX_LAYERS}")
    return pp * vpp


def chunks_per_rank(stages: int, pp: int, name: str) -> int:
    if stages % pp or not stages:
        raise Unknown(f"{name} gives {stages} stages, which is no multiple of the {pp} pipeline ranks")
    return stages // pp


def dealt(totals: Sequence[int], vpp: int) -> list[int]:
    """Each rank's total, dealt to its chunks in turn."""
    stage_count(len(totals), vpp)
    # The chunk that is dealt to first gets the rounded-up share.
    return [ceil_div(total - chunk, vpp) for chunk in range(vpp) for total in totals]


def with_ends(layers: int, pp: int, first: int | None, last: int | None) -> list[int]:
    """The layers of each rank, where the end ranks' are given and the others share the rest."""
    head = [] if first is None else [first]
    tail = [] if last is None else [last]
    rest = layers - sum(head + tail)
    ranks = pp - len(head + tail)
    if rest < 0 or ranks < 0 or (rest % ranks if ranks else rest):
        raise Unknown(f"the first and last stages leave {rest} of {layers} layers, which {ranks} ranks cannot share")
    return head + [rest // max(ranks, 1)] * ranks + tail


def uneven(counts: list[int] | None) -> list[int] | None:
    """An even split is left unsaid, so that it follows a change of model or pipeline."""
    return counts if counts and len(set(counts)) > 1 else None


def one_or_each(counts: list[int]) -> int | list[int]:
    return uneven(counts) or counts[0]
