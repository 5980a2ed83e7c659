"""What MindSpeed accepts: Megatron 0.12.1's rules, with its own stage lists and recompute switches."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_experts, check_inner_stages, check_interleaving, check_whole_kv_heads
from simulator.scenario import Scenario
from simulator.spec import Model, Strategy


def leading_dense_layers(model: Model) -> int:
    """The layers before the first with experts; 0 in a dense model."""
    return next((index for index, kind in enumerate(model.layer_kinds()) if kind.endswith("moe")), 0)


def _check_job(scenario: Scenario) -> Iterator[str]:
    if scenario.model.moe and scenario.job.moe_dispatcher != "alltoall":
        yield f"it has no {scenario.job.moe_dispatcher} dispatcher"


def _check_dense_layers(model: Model, s: Strategy) -> Iterator[str]:
    """It numbers a chunk's layers as if the split were even, so a later chunk must not seem to hold a dense one."""
    dense = leading_dense_layers(model)
    if dense and (dense >= model.layers // s.pp or dense > model.layers // s.stages):
        yield f"the {dense} leading dense layers must fit in an even chunk, and be fewer than a rank's even share"


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_experts(scenario, s)
    yield from check_interleaving(scenario, s)
    yield from check_inner_stages(s)
    moe = scenario.model.moe
    if moe and s.pp > 1:
        yield from _check_dense_layers(scenario.model, s)
    if moe and moe.bias and s.etp > 1:
        yield "experts with biases need etp 1"
    if "moe_act" in s.recompute_modules and not moe:
        yield "the module moe_act needs a model with experts"


RULES = Rules(
    check_whole_kv_heads,
    _check_rest,
    check_job=_check_job,
    least_first_stage=leading_dense_layers,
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
