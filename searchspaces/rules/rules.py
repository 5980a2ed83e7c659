"""What a framework can express, and the checks that several frameworks share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from simulator.scenario import Scenario
from simulator.schedules import SCHEDULES, stages_by_rank
from simulator.spec import Model, Strategy
from simulator.spec.strategy import Module

Check = Callable[[Scenario, Strategy], Iterator[str]]
# Who has its own count of recomputed layers: all layers or none, one count for every stage, each rank, each stage.
Granularity = Literal["all", "shared", "rank", "stage"]


def nothing(scenario: Scenario, strategy: Strategy | None = None) -> Iterator[str]:
    yield from ()


@dataclass(frozen=True)
class Rules:
    """The defaults allow everything that the simulator can price."""

    # Reads only tp, cp, cp_mode, sequence_parallel and overlap_tp, so that a search can ask it early.
    check_dense: Check = nothing
    check_rest: Check = nothing  # `layers_per_stage` may still be None
    check_job: Callable[[Scenario], Iterator[str]] = nothing  # what no strategy can mend
    # The overlaps that would do nothing in this strategy if they were on, each with the reason.
    idle_overlaps: Callable[[Scenario, Strategy], dict[str, str]] = lambda scenario, strategy: {}
    least_first_stage: Callable[[Model], int] = lambda model: 0  # layers that a pipeline's first stage must hold
    schedules: tuple[str, ...] = tuple(SCHEDULES)
    zeros: tuple[int, ...] = (0, 1, 2, 3)
    # The framework has these too, but no export writes them. So a search leaves them out, and an estimate accepts them.
    unexported_schedules: tuple[str, ...] = ()
    unexported_zeros: tuple[int, ...] = ()
    most_pipeline_zero: int = 3  # lets a search skip what `check_rest` would refuse in a pipeline
    cp_modes: tuple[str, ...] = ("ring", "a2a", "all_gather")
    modules: tuple[str, ...] = tuple(name for name in get_args(Module) if name != "per_op")
    overlaps: tuple[str, ...] = ("dp", "tp", "ep")
    degrees: tuple[str, ...] = ("tp", "pp", "cp", "ep", "etp")  # those that may exceed 1
    hybrid_sharding: bool = True  # `zero_group`
    recompute: Granularity = "shared"  # in one config for all ranks
    finest_recompute: Granularity = "stage"  # with `--per-stage-recompute`
    mixes_recompute: bool = True  # whole layers and modules on one rank
    empty_ends: bool = True  # the first and last stages may hold no layers


def check_support(rules: Rules, scenario: Scenario, s: Strategy) -> Iterator[str]:
    """The objections that follow from the fields of `rules`."""
    for degree in ("tp", "pp", "cp", "ep", "etp"):
        if getattr(s, degree) > 1 and degree not in rules.degrees:
            yield f"its config has no {degree}"
    if s.pp > 1 and s.schedule not in rules.schedules:
        yield f"{'the export' if s.schedule in rules.unexported_schedules else 'it'} has no {s.schedule} schedule"
    if s.vpp > 1 and s.pp == 1:
        yield "interleaving needs pp of 2 or more"
    if s.zero not in rules.zeros:
        lacking = "the export" if s.zero in rules.unexported_zeros else "it"
        yield f"{lacking} has no zero {s.zero}, only {' or '.join(map(str, rules.zeros))}"
    if s.cp > 1 and s.cp_mode not in rules.cp_modes:
        yield f"it has no cp_mode {s.cp_mode}"
    if s.zero_group not in (None, s.dp * s.cp) and not rules.hybrid_sharding:
        yield "it cannot shard over a part of the replicas (zero_group)"
    for name, applies in (("dp", s.dp * s.cp > 1), ("tp", s.tp > 1), ("ep", True)):
        if applies and getattr(s, f"overlap_{name}") and name not in rules.overlaps:
            yield f"it has no overlap_{name}"
    for module in s.recompute_modules:
        if module not in rules.modules:
            yield f"it cannot recompute the module {module}"
    if s.layers_per_stage is not None:
        yield from _check_stages(rules, s, s.layers_per_stage)
        if s.pp > 1 and s.layers_per_stage[0] < (least := rules.least_first_stage(scenario.model)):
            yield f"the first stage must hold {least} layers or more"


def _check_stages(rules: Rules, s: Strategy, layers: tuple[int, ...]) -> Iterator[str]:
    sizes = tuple(map(int.__add__, layers, s.encoder_layers_per_stage or (0,) * len(layers)))
    if not rules.empty_ends and 0 in sizes:
        yield "every stage needs a layer"
    full = s.recomputed(sizes)
    by_rank = [[(full[stage], sizes[stage]) for stage in own] for own in stages_by_rank(s.schedule, s.pp, s.vpp)]
    if rules.finest_recompute == "all" and any(full) and full != sizes:
        yield "it recomputes all layers or none"
    for group in {"shared": [list(zip(full, sizes, strict=True))], "rank": by_rank}.get(rules.finest_recompute, []):
        most = max(count for count, _ in group)
        if any(count != min(most, size) for count, size in group):
            yield "the chunks of a rank share one count of recomputed layers"
            break
    mixed = any(any(n for n, _ in own) and any(n < size for n, size in own) for own in by_rank)
    if mixed and s.recompute_modules and not rules.mixes_recompute:
        yield "one rank cannot recompute both whole layers and modules"


def check_widths(scenario: Scenario, s: Strategy) -> Iterator[str]:
    """What any tensor- or context-parallel layer needs to split evenly."""
    model = scenario.model
    seq_len = scenario.job.seq_len
    parts = parts_of(model)
    widths = {f"the {model.heads} heads": model.heads}
    if model.window_attention:
        heads = model.in_windowed_layers().heads
        widths[f"the {heads} heads"] = heads
    if model.compressed_attention:
        groups = model.compressed_attention.output_groups
        widths[f"the {groups} groups of attention's output"] = groups
    if "mlp" in parts:
        widths[f"the FFN width {model.ffn_hidden}"] = model.ffn_hidden
    if model.moe:
        widths[f"the shared experts' width {model.moe.shared_ffn_hidden}"] = model.moe.shared_ffn_hidden
    if model.mamba:
        widths[f"the {model.mamba.groups} Mamba groups"] = model.mamba.groups
    if model.linear_attention:
        widths[f"the {model.linear_attention.key_heads} linear-attention key heads"] = model.linear_attention.key_heads
    for encoder in model.encoders:
        widths[f"the FFN width {encoder.ffn_hidden} of {encoder.name}"] = encoder.ffn_hidden
        if encoder.kind != "projector":
            widths[f"the {encoder.heads} heads of {encoder.name}"] = encoder.heads
    yield from (f"tp {s.tp} does not divide {name}" for name, width in widths.items() if width % s.tp)
    if s.cp > 1 and seq_len % (2 * s.cp):
        yield f"2 x cp {s.cp} does not divide seq_len {seq_len}"
    if s.sequence_parallel and seq_len % (s.tp * s.cp):
        yield f"with sequence parallelism, tp {s.tp} x cp {s.cp} must divide seq_len {seq_len}"
    kv_heads = model.heads if model.mla else model.kv_heads
    if s.cp > 1 and s.cp_mode == "a2a" and kv_heads % (s.tp * s.cp):
        yield f"all-to-all CP needs tp {s.tp} x cp {s.cp} to divide the {kv_heads} KV heads"
    if s.cp > 1 and scenario.job.attention in ("flash1", "unfused"):
        yield "CP needs flash attention"
    if s.cp > 1 and s.cp_mode == "ring" and "window" in parts:
        yield "ring CP has no sliding window; use cp_mode a2a or all_gather"
    if s.overlap_tp and s.tp > 1 and not s.sequence_parallel:
        yield "overlap_tp needs sequence parallelism"


def check_whole_kv_heads(scenario: Scenario, s: Strategy) -> Iterator[str]:
    """`check_widths`, for frameworks that never let two ranks share a KV head."""
    yield from check_widths(scenario, s)
    if not scenario.model.mla and scenario.model.kv_heads % s.tp:
        yield f"tp {s.tp} does not divide the {scenario.model.kv_heads} KV heads"


def check_experts(scenario: Scenario, s: Strategy) -> Iterator[str]:
    if moe := scenario.model.moe:
        if moe.expert_ffn_hidden % s.etp:
            yield f"etp {s.etp} does not divide the experts' width {moe.expert_ffn_hidden}"
        if s.tp > 1 and not s.sequence_parallel:
            yield "MoE with TP needs sequence parallelism"


def check_interleaving(scenario: Scenario, s: Strategy) -> Iterator[str]:
    if s.schedule == "interleaved" and s.vpp > 1 and (count := micro_batches(scenario, s)) % s.pp:
        yield f"interleaving needs pp {s.pp} to divide the {count} micro-batches"


def check_inner_stages(s: Strategy) -> Iterator[str]:
    if s.layers_per_stage and 0 in s.layers_per_stage[1:-1] and not s.encoder_layers_per_stage:
        yield "only the first and last stages may hold no layers"


def parts_of(model: Model) -> set[str]:
    """The parts that occur in the language model's layers."""
    if model.layer_pattern:
        return set("+".join(model.layer_pattern[: model.layers]).split("+"))
    dense = model.moe.dense_layers if model.moe else model.layers
    parts = {"window" if model.sliding_window else "attention"}
    if dense > 0:
        parts.add("mlp")
    if dense < model.layers:
        parts.add("moe")
    return parts


def recomputes_layers(s: Strategy) -> bool:
    return any(s.recompute_layers) if isinstance(s.recompute_layers, tuple) else s.recompute_layers != 0


def micro_batches(scenario: Scenario, s: Strategy) -> int:
    return scenario.job.global_batch // (s.dp * s.micro_batch)
