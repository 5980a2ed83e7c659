"""Activation checkpointing: the time that it adds to a backward, and the bytes that a layer still saves."""

from typing import NamedTuple

from simulator.cost.totals import Rerun, Totals
from simulator.layers.op import Op

PER_OP = "per_op"  # torchtitan's policy, which takes the place of any other module


class Recomputed(NamedTuple):
    rerun_s: float
    saved_bytes: float


def reruns_of(op: Op, rerun_s: float, kernel_s: float) -> list[Rerun]:
    """What each recompute module does to an operator. `rerun_s` is its kernel with its exposed traffic."""
    reruns = [Rerun(op.rerun_by, rerun_s, 0), Rerun(op.dropped_by, 0, op.saved_bytes)]
    if op.kernel != "attention":  # the policy keeps attention's output
        time_s = rerun_s - op.per_op_kept_share * kernel_s
        reruns.append(Rerun((PER_OP,), time_s, op.saved_bytes - op.per_op_kept_bytes))
    return reruns


def merged(reruns: list[Rerun]) -> list[Rerun]:
    """One entry for each set of modules."""
    times_s: dict[tuple[str, ...], float] = {}
    spared_bytes: dict[tuple[str, ...], float] = {}
    for rerun in reruns:
        if rerun.modules:
            times_s[rerun.modules] = times_s.get(rerun.modules, 0) + rerun.time_s
            spared_bytes[rerun.modules] = spared_bytes.get(rerun.modules, 0) + rerun.spared_bytes
    return [Rerun(modules, time_s, spared_bytes[modules]) for modules, time_s in times_s.items()]


def full(totals: Totals) -> Recomputed:
    """The layer keeps only its input, and runs its forward again."""
    if not any(totals.backward):  # it is frozen, as is all before it
        return Recomputed(0, totals.input_bytes)
    return Recomputed(totals.forward.total_s - totals.skipped_s, totals.input_bytes)


def selective(totals: Totals, modules: tuple[str, ...]) -> Recomputed:
    """Only the operators that belong to `modules` run again."""
    if not modules:
        return Recomputed(0.0, totals.saved_bytes)
    chosen = {PER_OP} if PER_OP in modules else set(modules)
    rerun_s = 0.0
    spared_bytes = 0.0
    for rerun in totals.reruns:
        if not chosen.isdisjoint(rerun.modules):
            rerun_s += rerun.time_s
            spared_bytes += rerun.spared_bytes

    saved_bytes = totals.saved_bytes - spared_bytes
    if PER_OP in modules:  # the whole layer is one checkpoint, which keeps its input
        saved_bytes += totals.input_bytes
    # No choice of modules saves less than full recompute does, or more than none.
    saved_bytes = max(saved_bytes, totals.input_bytes)
    return Recomputed(rerun_s, min(saved_bytes, totals.saved_bytes))
