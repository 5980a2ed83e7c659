"""What megatron-core 0.21.0 accepts, with the rules that it applies only once a job is running."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_experts, check_widths, micro_batches
from simulator.scenario import Scenario
from simulator.spec import Strategy


def check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_widths(scenario, s)
    model = scenario.model
    if not model.mla and model.kv_heads % s.tp and s.tp % model.kv_heads:
        yield f"tp {s.tp} is neither a divisor nor a multiple of the {model.kv_heads} KV heads"
    domain = scenario.cluster.nvlink_domain
    if s.overlap_tp and s.tp > 1 and (s.tp > domain or scenario.device.topology == "pcie"):
        yield "overlap_tp needs the TP group on one NVLink fabric"


def check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_experts(scenario, s)
    model, job, modules = scenario.model, scenario.job, s.recompute_modules
    if model.moe and model.moe.bias and s.etp > 1:
        yield "experts with biases need etp 1"
    if model.moe and job.moe_dispatcher != "alltoall" and s.ep * s.etp == 1:
        yield f"the {job.moe_dispatcher} dispatcher needs ep or etp above 1"
    if s.vpp > 1 and s.pp == 1:
        yield "interleaving needs pp of 2 or more"
    if s.vpp > 1 and (count := micro_batches(scenario, s)) % s.pp:
        yield f"interleaving needs pp {s.pp} to divide the {count} micro-batches"
    if s.zero >= 2 and s.pp > 1:
        yield f"zero {s.zero} is Megatron FSDP, which runs without a pipeline"
    recomputes_layers = any(s.recompute_layers) if isinstance(s.recompute_layers, tuple) else s.recompute_layers != 0
    if s.overlap_ep:
        if s.ep == 1 or (s.pp > 1 and s.vpp == 1):
            yield "overlap_ep needs ep above 1, and vpp above 1 in a pipeline"
        if "moe" in modules or recomputes_layers:
            yield "overlap_ep cannot recompute whole layers or the module moe"
        if s.zero >= 2:
            yield "overlap_ep is not offered with Megatron FSDP"
    if job.cuda_graphs and (recomputes_layers or "moe" in modules):
        yield "CUDA graphs exclude recomputing whole layers or the module moe"
    if "mla_up_proj" in modules and not model.mla:
        yield "the module mla_up_proj needs latent attention"
    if {"moe", "moe_act", "shared_experts"} & set(modules) and not model.moe:
        yield "the modules moe, moe_act and shared_experts need a model with experts"


RULES = Rules(
    check_dense,
    check_rest,
    schedules=("1f1b", "interleaved"),
    hybrid_sharding=False,
    finest_recompute="rank",
    mixes_recompute=False,
)
