"""What MindSpeed accepts: Megatron 0.12.1's rules, with its own stage lists and recompute switches."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_experts, check_inner_stages, check_interleaving, check_whole_kv_heads
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_experts(scenario, s)
    yield from check_interleaving(scenario, s)
    yield from check_inner_stages(s)
    moe = scenario.model.moe
    if moe and moe.bias and s.etp > 1:
        yield "experts with biases need etp 1"
    if "moe_act" in s.recompute_modules and not moe:
        yield "the module moe_act needs a model with experts"


RULES = Rules(
    check_whole_kv_heads,
    _check_rest,
    schedules=("1f1b", "interleaved"),
    unexported_schedules=("dualpipev",),
    zeros=(0, 1),
    unexported_zeros=(3,),  # its FSDP2 back end
    cp_modes=("ring", "a2a"),
    modules=("layernorm", "moe_act"),  # they apply to the layers after those that are recomputed whole
    overlaps=("dp",),
    hybrid_sharding=False,
    finest_recompute="shared",
    empty_ends=False,
)
