"""Whether a plan fits, which rank is the fullest, and the flags that would make it safe."""

from collections.abc import Collection
from typing import Any, Literal

from planner.frameworks.export import FORMATS
from planner.frameworks.writing.target import Run
from planner.plan import SECTIONS, Plan
from planner.questions.advice import Fix, advise
from planner.questions.remedies import Alters
from planner.scenarios import scenario_of
from simulator.layers.hook import Hook
from simulator.soundness import default_split
from simulator.spec import Record

_DEGREES = {"gpus", "tp", "pp", "dp", "cp", "ep", "etp", "micro_batch"}


class Suggestion(Record):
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
    suggestions: tuple[Suggestion, ...]


def judge(
    given: Plan, plan: Plan, hook: Hook | None = None, tolerance_gib: float = 0, derived: Collection[str] = ()
) -> Advice:
    """`plan` is `given`, priced. `derived` names the keys that follow from the degrees, as the input left them out."""
    assert plan.predicted
    ranks, limit = plan.predicted.memory_by_rank, plan.predicted.capacity_gib - (plan.margin_gib or 0)
    overs = [rank.needed_gib - limit for rank in ranks]
    over = max(overs)
    worst = max(range(len(ranks)), key=lambda i: overs[i] + (over <= 0) * ranks[i].margin_gib)
    idle_gib = max(rank.needed_gib - rank.activations_gib - rank.temporary_gib for rank in ranks)
    fixes = []
    if not plan.predicted.safe:
        known = _launcher_objections(plan, hook)  # such as a model that it cannot build, which no flag changes
        fixes = advise(plan, hook, lambda other: _launcher_objections(other, hook) <= known)
    return Advice(
        verdict="close" if tolerance_gib and abs(over) <= tolerance_gib else "fits" if over <= 0 else "over",
        limit_gib=limit,
        fullest_rank=worst,
        over_gib=overs[worst],
        ranks_over=tuple(rank for rank, gib in enumerate(overs) if gib > 0),
        state_overflows=idle_gib > limit,
        suggestions=tuple(_suggestion(given, plan, fix, derived) for fix in fixes),
    )


def _launcher_objections(plan: Plan, hook: Hook | None) -> set[str]:
    if (target := FORMATS.get(plan.framework)) is None:
        return set()
    # Megatron's own scripts have no LoRA, but Bridge runs the same plan with it.
    scenario = scenario_of(
        plan.replace(job=plan.job.replace(lora_rank=0)) if plan.framework == "megatron" else plan, hook
    )
    return {*target.refusals(scenario), *target.objections(Run(scenario, plan.chosen))}


def _suggestion(given: Plan, plan: Plan, fix: Fix, derived: Collection[str]) -> Suggestion:
    assert plan.predicted
    old, new, s = _values(plan), _values(fix.plan), fix.plan.chosen
    keys = {key for key in new if new[key] != old[key]}
    if keys & {*_DEGREES, "lora_rank"}:
        keys.update(derived)
    if "tp" in keys and plan.chosen.tp == 1 and not s.sequence_parallel:  # a new tp would turn it on
        keys.add("sequence_parallel")
    if keys & {"pp", "vpp"}:  # a split that the input gave would not suit the new stages
        lists = {"layers_per_stage", *["encoder_layers_per_stage"][: plan.model.encoder_layers]}
        usual = default_split(plan.model, s.stages) == (s.layers_per_stage, s.encoder_layers_per_stage)
        needed = not usual or any(getattr(given.chosen, key) is not None for key in lists)
        keys = keys | lists if needed else keys - lists
    return Suggestion(
        changes=tuple(remedy.name for remedy in fix.remedies),
        flags=tuple(word for key, value in new.items() if key in keys for word in _flag(key, value)),
        alters=fix.alters,
        step_time_s=fix.predicted.step_time_s,
        slower_by=fix.predicted.step_time_s / plan.predicted.step_time_s - 1,
        needed_gib=max(rank.needed_gib for rank in fix.predicted.memory_by_rank),
    )


def _values(plan: Plan) -> dict[str, Any]:
    return {key: value for section in SECTIONS for key, value in getattr(plan, section)}


def _flag(key: str, value: Any) -> list[str]:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)]
