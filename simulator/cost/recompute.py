"""Activation checkpointing: the time that it adds to a backward, and the bytes that a layer still saves."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from simulator.cost.totals import Rerun, Totals
from simulator.layers.op import Op

PER_OP = "per_op"  # torchtitan's policy, which takes the place of any other module
_POLICY = (PER_OP,)


class Recomputed(NamedTuple):
    rerun_s: float
    saved_bytes: float


def reruns_of(timed_ops: Iterable[tuple[Op, float, float]]) -> list[Rerun]:
    """What the recompute modules do to these operators, with one entry for each set of modules.

    Each operator comes with the time of its rerun, which has its exposed traffic too, and that of its kernel alone.
    """
    times_s: defaultdict[tuple[str, ...], float] = defaultdict(float)
    spared_bytes: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for op, rerun_s, kernel_s in timed_ops:
        if op.rerun_by:
            times_s[op.rerun_by] += rerun_s
        if op.dropped_by:
            spared_bytes[op.dropped_by] += op.saved_bytes
        if op.kernel != "attention":  # the policy keeps attention's output
            unkept_s = kernel_s if op.per_op_keeps_traffic else rerun_s
            times_s[_POLICY] += unkept_s - op.per_op_kept_share * kernel_s
            spared_bytes[_POLICY] += op.saved_bytes - op.per_op_kept_bytes
    return [Rerun(modules, times_s[modules], spared_bytes[modules]) for modules in times_s | spared_bytes]


def full(totals: Totals) -> Recomputed:
    """The layer keeps only its input, and runs its forward again."""
    if not any(totals.backward):  # it is frozen, as is all before it
        return Recomputed(0, totals.input_bytes)
    return Recomputed(totals.forward.total_s + totals.unhidden_s - totals.skipped_s, totals.input_bytes)


def selective(totals: Totals, modules: tuple[str, ...]) -> Recomputed:
    """Only the operators that belong to `modules` run again."""
    if not modules:
        return Recomputed(0.0, totals.saved_bytes)
    chosen = {PER_OP} if PER_OP in modules else set(modules)
    rerun_s = 0.0
    spared_bytes = 0.0
    for own_modules, own_s, own_bytes in totals.reruns:
        if not chosen.isdisjoint(own_modules):
            rerun_s += own_s
            spared_bytes += own_bytes

    saved_bytes = totals.saved_bytes - spared_bytes
    if PER_OP in modules:  # the whole layer is one checkpoint, which keeps its input
        saved_bytes += totals.input_bytes
    # No choice of modules saves less than full recompute does, or more than none.
    saved_bytes = max(saved_bytes, totals.input_bytes)
    return Recomputed(rerun_s, min(saved_bytes, totals.saved_bytes))
