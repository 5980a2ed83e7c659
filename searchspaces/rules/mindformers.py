"""What mindformers 2.1.0 accepts in graph mode."""

from collections.abc import Iterator

from searchspaces.rules.rules import (
    Rules,
    check_experts,
    check_inner_stages,
    check_interleaving,
    check_whole_kv_heads,
    micro_batches,
    parts_of,
)
from simulator.scenario import Scenario
from simulator.spec import Strategy

LEAST_COMPRESSED_TOKENS = 2048  # it refuses to compress the attention mask of a shorter sequence


def _check_job(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if job.fused_cross_entropy and job.loss_kernel != "best":  # its best is the plain one
        yield f"it has no fused loss, so no loss_kernel {job.loss_kernel}"
    if scenario.model.moe and job.moe_dispatcher != "alltoall":
        yield f"it has no {job.moe_dispatcher} dispatcher"


def compresses_mask(scenario: Scenario, s: Strategy) -> bool:
    """Whether attention can do without a seq_len x seq_len mask. Ring CP makes its own."""
    is_ring = s.cp > 1 and s.cp_mode == "ring"
    return scenario.job.attention != "unfused" and scenario.job.seq_len >= LEAST_COMPRESSED_TOKENS and not is_ring


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_experts(scenario, s)
    yield from check_interleaving(scenario, s)
    yield from check_inner_stages(s)
    if (count := micro_batches(scenario, s)) < s.pp:
        yield f"{count} micro-batches are fewer than pp {s.pp}"
    if s.dp * s.tp % s.ep:
        yield f"ep {s.ep} does not divide dp {s.dp} x tp {s.tp}"
    if not s.overlap_dp and s.dp * s.cp > 1:
        yield "it has no switch that turns overlap_dp off"
    if scenario.model.encoders and s.pp > 1:
        yield "its pipeline stages are planned only for a language model alone"
    modules = s.recompute_modules
    if ("mlp" in modules) != ("moe" in modules) and {"mlp", "moe"} <= parts_of(scenario.model):
        yield "dense and expert layers share one name for the MLP, so recompute the modules mlp and moe together"


RULES = Rules(
    check_whole_kv_heads,
    _check_rest,
    check_job=_check_job,
    schedules=("1f1b", "interleaved"),
    zeros=(0, 1),
    unexported_schedules=("zbv",),
    unexported_zeros=(2, 3),
    cp_modes=("all_gather", "a2a", "ring"),
    modules=("core_attn", "mlp", "moe", "shared_experts"),
    overlaps=("dp",),
    degrees=("tp", "pp", "cp", "ep"),
    hybrid_sharding=False,
    recompute="stage",
)
