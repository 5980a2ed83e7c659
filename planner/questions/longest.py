"""The longest sequence with which some plan fits."""

import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from planner.inputs.loading import complete, gather
from planner.optimize.result import Options
from planner.optimize.winner import GAVE_UP, best_plan, find_winner
from planner.plan import Plan
from simulator.errors import InputError, NothingFitsError
from simulator.layers.hook import Hook
from simulator.spec.record import MAX_SIZE

RESOLUTION = 128  # tokens; attention kernels work in blocks of this size
HOPELESS_TOKENS_A_GPU = 1024  # if nothing up to this length fits, nothing longer will


class Longest(NamedTuple):
    job: Plan  # at that length, without a strategy
    limited_by: Literal["memory", "positions", "size limit", "time limit", "effort limit", "interrupt"]


def at_length(plan: Plan, seq_len: int) -> Plan:
    """A batch that was left open becomes what a search at this length would assume."""
    values = plan.replace(strategy=None, predicted=None, objections=()).to_dict()
    if "job.global_batch" in plan.assumed:
        del values["job"]["global_batch"]
    return complete(gather(values, {"seq_len": seq_len}), needs_strategy=False)


class _OutOfTimeError(Exception):
    pass


def longest_sequence(
    plan: Plan, options: Options, hook: Hook | None = None, progress: Callable[[int], None] | None = None
) -> Longest:
    """`progress` hears each length before it is tried."""
    any_plan = Options(options.space, options.per_stage_recompute, gap=10, time_limit_s=options.time_limit_s)
    gpus = plan.cluster.gpus
    most = plan.model.learned_positions or MAX_SIZE
    deadline = time.monotonic() + (options.time_limit_s or math.inf)
    best = 0
    legal = list[int]()
    undecided = list[int]()

    def fits(seq_len: int) -> bool:
        nonlocal best
        if seq_len > most:
            return False
        if best and time.monotonic() > deadline:
            raise _OutOfTimeError
        if progress:
            progress(seq_len)
        try:
            found = best_plan(at_length(plan, seq_len), any_plan, hook)
        except InputError:
            return False
        legal.append(seq_len)
        if found.gave_up:
            undecided.append(seq_len)
        best = max(best, seq_len) if found.plan else best
        return found.plan is not None

    try:
        if not (plan.model.learned_positions and fits(most)):
            # TP and CP must divide the length, and they may take the odd factor of the device count.
            for odd in sorted({1, gpus // (gpus & -gpus)}):
                unit = 2 * odd << max(0, math.ceil(math.log2(RESOLUTION / (2 * odd))))
                _climb(fits, unit, HOPELESS_TOKENS_A_GPU * gpus)
    except _OutOfTimeError:
        return Longest(at_length(plan, best), "time limit")
    except KeyboardInterrupt:
        if not best:
            raise
        return Longest(at_length(plan, best), "interrupt")
    if not best:
        shortest = min(legal, default=min(most, RESOLUTION))
        miss = find_winner(at_length(plan, shortest), any_plan, hook)
        if undecided:
            raise NothingFitsError(f"at {min(undecided):,} tokens, {GAVE_UP}")
        if miss.over_gib is None:
            raise InputError(miss.reason)
        raise NothingFitsError(
            f"no sequence fits on {gpus:,} x {plan.cluster.device_name}: at {shortest:,} tokens the nearest plan is "
            f"{max(miss.over_gib, 0.1):,.1f} GiB a GPU over. It needs more GPUs, or more sharding."
        )
    if any(seq_len > best for seq_len in undecided):
        return Longest(at_length(plan, best), "effort limit")
    if best < most:
        return Longest(at_length(plan, best), "memory")
    return Longest(at_length(plan, best), "positions" if plan.model.learned_positions else "size limit")


def _climb(fits: Callable[[int], bool], unit: int, hopeless: int) -> None:
    """Doubles, then settles one binary digit after another. So each layout meets the lengths that it can divide.

    A short sequence may fail only because it has no room for CP, so failures below `hopeless` do not end the start.
    """
    length = unit
    while not fits(length):
        if length > hopeless:
            return
        length *= 2
    while fits(2 * length):
        length *= 2
    step = length
    while (step := step // 2) >= unit:
        length += step * fits(length + step)
