"""The verdict on a plan's memory, and the changes that would make it safe."""

from collections.abc import Sequence

from planner.plan import Plan
from planner.questions.verdict import Advice, SuggestedPlan
from planner.report import words
from planner.report.terminal import table

_CHANGES = {
    "rules": "what the framework has",
    "layers_per_stage": "move layers",
    "micro_batch": "smaller micro-batch",
    "recompute_modules": "recompute modules",
    "recompute_layers": "recompute layers",
    "sequence_parallel": "sequence parallelism",
    "zero": "more ZeRO sharding",
    "schedule": "fewer micro-batches in flight",
    "attention": "flash attention",
    "sync_each_batch": "shard gradients while they accumulate",
    "fused_cross_entropy": "fused loss",
    "cross_entropy_chunks": "chunked loss",
    "grad_dtype": "bf16 gradients",
    "optimizer_dtype": "bf16 optimizer state",
    "base_dtype": "bf16 base weights",
    "optimizer": "8-bit Adam",
    "master_weights": "pure bf16",
    "base_weights": "4-bit base weights",
    "qlora": "train only LoRA adapters, on 4-bit weights",
    "optimizer_offload": "offload the optimizer",
    "weight_offload": "offload the optimizer and the weights",
    "activation_offload": "offload activations",
    "lora_rank": "train only LoRA adapters",
    "gpus": "more GPUs",
    **{degree: f"more {degree.upper()}" for degree in ("tp", "pp", "ep", "etp", "cp")},
}
HEADINGS = {
    "nothing": "Add the flags of any one line, and it fits with its margin:",
    "numerics": "These fit, but change the numerics, the first the least:",
    "job": "These fit, but change the job:",
}


def advice_text(plan: Plan, advice: Advice) -> str:
    assert plan.predicted
    if plan.predicted.safe:
        return verdict_line(plan, advice)
    causes = [] if _is_only_the_host_over(plan, advice) else cause_lines(plan, advice)
    blocks = ["\n".join([verdict_line(plan, advice), *causes])]
    for alters, heading in HEADINGS.items():
        if suggestions := [suggestion for suggestion in advice.suggestions if suggestion.alters == alters]:
            blocks.append(f"{heading}\n{_table(suggestions)}")
    if any(suggestion.alters == "nothing" for suggestion in advice.suggestions):
        blocks.append("`planner search` with the same input finds the fastest plan that fits.")
    else:
        why = f"{plan.framework} refuses this layout, and no" if plan.objections else "No"
        blocks.append(f"{why} small change of strategy was found that fits. `planner search` tries every layout.")
    return "\n\n".join(blocks)


def _is_only_the_host_over(plan: Plan, advice: Advice) -> bool:
    assert plan.predicted
    return plan.predicted.overfills_host and not advice.ranks_over


def without_offload_text(suggestions: Sequence[SuggestedPlan]) -> str:
    heading = "These need no offloaded optimizer, but change what is trained. Add the flags and search again:"
    return f"{heading}\n{_table(suggestions)}"


def _table(suggestions: Sequence[SuggestedPlan]) -> str:
    return table([("step", "", "GiB", "change", "flags"), *map(suggestion_cells, suggestions)], left=(3, 4))


def verdict_line(plan: Plan, advice: Advice) -> str:
    assert plan.predicted
    rank = plan.predicted.memory_by_rank[advice.fullest_rank]
    capacity = plan.predicted.capacity_gib
    limit = f"{advice.limit_gib:,.1f}"
    if plan.margin_gib:
        limit += f" ({capacity:,.1f} less the margin of {plan.margin_gib:g})"
    who = f"pipeline rank {advice.fullest_rank}" if plan.chosen.pp > 1 else "each GPU"
    needs = f"{who} needs {rank.needed_gib:,.1f} GiB of {limit}"
    if _is_only_the_host_over(plan, advice):
        offloaded = f"{plan.predicted.host_memory_gib:,.0f} GiB"
        return f"Does not fit: it offloads {offloaded} to a host that has {plan.cluster.host_memory_gib:,.0f}."
    if advice.verdict == "over":
        others = len(advice.ranks_over) - 1
        more = f" {others} more {'rank is' if others == 1 else 'ranks are'} over too." if others else ""
        return f"Does not fit: {needs}, which is {advice.over_gib:,.1f} over.{more}"
    if advice.verdict == "close":
        return f"Close: {needs}, which is within the tolerance, so it counts as fitting."
    if not plan.predicted.safe:
        return f"Fits, but not safely: {needs}, and the estimate's uncertainty asks for {rank.margin_gib:.1f} more."
    return f"Fits: {needs}{words.printable(plan.doubt())}."


def cause_lines(plan: Plan, advice: Advice) -> list[str]:
    assert plan.predicted
    rank = plan.predicted.memory_by_rank[advice.fullest_rank]
    parts = {
        "activations": rank.activations_gib,
        "optimizer state": rank.optimizer_gib,
        "gradients": rank.gradients_gib,
        "weights": rank.weights_gib,
        "temporaries": rank.temporary_gib,
        "runtime overhead": rank.needed_gib - rank.allocated_gib,
    }
    largest = sorted(parts.items(), key=lambda part: -part[1])
    lines = [f"It holds {', '.join(f'{name} {gib:,.1f}' for name, gib in largest if gib >= 0.05)}."]
    if advice.state_overflows:
        lines.append(
            "Weights, gradients and optimizer state overflow even with no activations, so they need more sharding."
        )
    return lines


def suggestion_cells(suggestion: SuggestedPlan) -> tuple[str, ...]:
    changes = suggestion.changes
    if "--weight-offload" in suggestion.flags:  # FSDP has one switch for both
        changes = tuple("weight_offload" if name == "optimizer_offload" else name for name in changes)
    return (
        words.seconds(suggestion.step_time_s),
        f"{suggestion.slower_by:+z.1%}",
        f"{suggestion.needed_gib:.1f}",
        ", ".join(_CHANGES[name] for name in dict.fromkeys(changes)),
        " ".join(suggestion.flags),
    )
