"""Each framework's rules."""

from dataclasses import replace

from searchspaces.rules import deepspeed, megatron, mindformers, mindspeed, torchtitan
from searchspaces.rules.rules import Rules, check_experts, check_support, check_whole_kv_heads, check_widths
from simulator.scenario import Scenario
from simulator.spec import Strategy

__all__ = ["RULES", "Rules", "objections"]

RULES = {
    "megatron": megatron.RULES,
    "mindspeed": mindspeed.RULES,
    "mindformers": mindformers.RULES,
    "torchtitan": torchtitan.RULES,
    "deepspeed": deepspeed.RULES,
    # These have no launcher here, so their rules only keep a search within what such code commonly does.
    "fsdp": Rules(zeros=(2, 3), modules=(), overlaps=("dp",), degrees=()),
    "nanotron": Rules(
        check_whole_kv_heads,
        schedules=("1f1b",),
        zeros=(0, 1),
        modules=(),
        overlaps=("dp", "tp"),
        degrees=("tp", "pp"),
        hybrid_sharding=False,
        recompute="all",
        finest_recompute="all",
    ),
    "generic": Rules(check_widths, check_experts),
}


def objections(scenario: Scenario, strategy: Strategy, *, to_export: bool = True) -> list[str]:
    """Why the scenario's framework would refuse an arithmetically sound strategy, or no export could write it."""
    rules = RULES[scenario.framework.name]
    if not to_export and (rules.unexported_schedules or rules.unexported_zeros):
        schedules, zeros = rules.schedules + rules.unexported_schedules, rules.zeros + rules.unexported_zeros
        hybrid = rules.hybrid_sharding or strategy.zero in rules.unexported_zeros
        rules = replace(rules, schedules=schedules, zeros=zeros, hybrid_sharding=hybrid)
    return [
        *rules.check_dense(scenario, strategy),
        *check_support(rules, scenario, strategy),
        *rules.check_rest(scenario, strategy),
    ]
