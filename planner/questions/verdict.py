"""Whether a plan fits, which rank is the fullest, and the flags that would make it safe."""

from collections.abc import Collection
from typing import Any, Literal

from planner.optimize.savers import Alters, export_objections, flag_words
from planner.plan import SECTIONS, Plan
from planner.questions.advice import Fix, advise
from planner.questions.remedies import OFFLOADS
from planner.scenarios import priced
from simulator.layers.hook import Hook
from simulator.soundness import default_split
from simulator.spec import Record

_DEGREES = {"gpus", "tp", "pp", "dp", "cp", "ep", "etp", "micro_batch"}


class SuggestedPlan(Record):
    changes: tuple[str, ...]  # the kinds of change, by the key that each is about
    flags: tuple[str, ...]  # to add to the command line
    alters: Alters
    step_time_s: float
    slower_by: float  # as a share of the step time of the plan as it stands
    needed_gib: float  # on the fullest rank


class Advice(Record):
    verdict: Literal["fits", "close", "over"]  # against the limit; close: within the tolerance of it
    limit_gib: float  # the capacity, less a margin that was given
    fullest_rank: int  # the pipeline rank that is nearest to the limit, or furthest past it
    over_gib: float  # negative when there is room
    ranks_over: tuple[int, ...]
    state_overflows: bool  # weights, gradients and optimizer do not fit even with no activations
    suggestions: tuple[SuggestedPlan, ...]


def judge(
    given: Plan, plan: Plan, hook: Hook | None = None, tolerance_gib: float = 0, derived: Collection[str] = ()
) -> Advice:
    """`plan` is `given`, priced. `derived` names the keys that follow from the degrees, as the input left them out."""
    assert plan.predicted
    ranks = plan.predicted.memory_by_rank
    limit_gib = plan.predicted.capacity_gib - (plan.margin_gib or 0)
    overs_gib = [rank.needed_gib - limit_gib for rank in ranks]
    over_gib = max(overs_gib)
    # Where all ranks fit, the fullest is the one that is nearest to its margin.
    fullness = overs_gib if over_gib > 0 else [rank.needed_gib + rank.margin_gib for rank in ranks]
    fullest = fullness.index(max(fullness))
    idle_gib = max(rank.needed_gib - rank.activations_gib - rank.temporary_gib for rank in ranks)

    fixes = []
    if not plan.predicted.safe:
        known = export_objections(plan, hook)  # such as a model that it cannot build, which no flag changes
        fixes = advise(plan, hook, lambda other: export_objections(other, hook) <= known)
    return Advice(
        verdict="over" if plan.predicted.overfills_host else _verdict(over_gib, tolerance_gib),
        limit_gib=limit_gib,
        fullest_rank=fullest,
        over_gib=overs_gib[fullest],
        ranks_over=tuple(rank for rank, gib in enumerate(overs_gib) if gib > 0),
        state_overflows=idle_gib > limit_gib,
        suggestions=tuple(_suggestion(given, plan, fix, derived) for fix in fixes),
    )


def instead_of_offloading(plan: Plan, hook: Hook | None) -> tuple[SuggestedPlan, ...]:
    """For a priced plan that offloads its optimizer: changes of numerics with which a like plan needs no such thing.

    Their flags hold only the job's keys, since they are for another search.
    """
    assert plan.predicted
    on_device = priced(plan.replace(job=plan.job.replace(optimizer_offload=False, weight_offload=False)), hook)
    if on_device.predicted is None or on_device.predicted.safe:
        return ()
    known = export_objections(plan, hook)

    def accepts(other: Plan) -> bool:
        is_alike = other.cluster == plan.cluster and not other.job.optimizer_offload
        return is_alike and export_objections(other, hook) <= known

    suggestions = []
    for fix in advise(on_device, hook, accepts):
        if fix.dearest and fix.dearest not in OFFLOADS:
            changed = [(key, value) for key, value in fix.plan.job if value != getattr(on_device.job, key)]
            suggestion = _suggestion(plan, plan, fix, ()).replace(
                changes=tuple(remedy.name for remedy in fix.remedies if remedy.alters != "nothing"),
                flags=tuple(word for key, value in changed for word in flag_words(key, value)),
            )
            suggestions.append(suggestion)
    return tuple(suggestions)


def _verdict(over_gib: float, tolerance_gib: float) -> Literal["fits", "close", "over"]:
    if tolerance_gib and abs(over_gib) <= tolerance_gib:
        return "close"
    return "fits" if over_gib <= 0 else "over"


def _suggestion(given: Plan, plan: Plan, fix: Fix, derived: Collection[str]) -> SuggestedPlan:
    assert plan.predicted
    keys = _keys_to_give(given, plan, fix.plan, derived)
    values = _values(fix.plan)
    return SuggestedPlan(
        changes=tuple(remedy.name for remedy in fix.remedies),
        flags=tuple(word for key, value in values.items() if key in keys for word in flag_words(key, value)),
        alters=fix.alters,
        step_time_s=fix.predicted.step_time_s,
        slower_by=fix.predicted.step_time_s / plan.predicted.step_time_s - 1,
        needed_gib=max(rank.needed_gib for rank in fix.predicted.memory_by_rank),
    )


def _keys_to_give(given: Plan, plan: Plan, fixed: Plan, derived: Collection[str]) -> set[str]:
    """Those that changed, and those that would change with them unless they were given too."""
    old_values = _values(plan)
    keys = {key for key, value in _values(fixed).items() if value != old_values[key]}
    strategy = fixed.chosen
    if keys & {*_DEGREES, "lora_rank"}:
        keys.update(derived)
    if "tp" in keys and plan.chosen.tp == 1 and not strategy.sequence_parallel:  # a new tp would turn it on
        keys.add("sequence_parallel")
    if not keys & {"pp", "vpp"}:
        return keys
    # A split that the input gave would not suit the new stages.
    splits = {"layers_per_stage", "encoder_layers_per_stage"} if plan.model.encoder_layers else {"layers_per_stage"}
    split = (strategy.layers_per_stage, strategy.encoder_layers_per_stage)
    was_given = any(getattr(given.chosen, key) is not None for key in splits)
    if was_given or split != default_split(plan.model, strategy.stages):
        return keys | splits
    return keys - splits


def _values(plan: Plan) -> dict[str, Any]:
    return {key: value for section in SECTIONS for key, value in getattr(plan, section)}
