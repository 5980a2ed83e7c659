"""What DeepSpeed 0.20.3's JSON config can express. Its pipeline is built in Python, so a config has none."""

from collections.abc import Iterator

from searchspaces.rules.devices import BEFORE_HOPPER, check_dispatch_group, check_dispatcher
from searchspaces.rules.rules import Rules, check_whole_kv_heads
from simulator.cost.state import calls_for_bf16_optimizer
from simulator.scenario import Scenario
from simulator.spec import Model, Strategy


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_whole_kv_heads(scenario, s)
    job = scenario.job
    if s.tp > 1 and job.fused_cross_entropy and job.loss_kernel == "linear" and scenario.model.numerics.logit_softcap:
        yield "AutoTP's linear loss cannot cap the logits"
    if s.tp > 1 and s.sequence_parallel:
        yield "AutoTP has no sequence parallelism; give --no-sequence-parallel"


def _check_job(scenario: Scenario) -> Iterator[str]:
    yield from check_dispatcher(scenario)
    if scenario.model.moe and scenario.job.moe_dispatcher == "hybridep":
        yield "it has no hybridep dispatcher"
    if scenario.model.moe and scenario.job.moe_dispatcher == "deepep" and scenario.device.generation in BEFORE_HOPPER:
        yield f"it runs only DeepEP 2, which needs Hopper, not {scenario.device.name}"


def _check_experts(model: Model, s: Strategy) -> Iterator[str]:
    """AutoEP replaces the modules of a few families. It leaves any other as it is, whole on every rank."""
    moe = model.moe
    if moe and s.ep > 1 and (moe.bias or moe.latent_hidden or moe.branch_norms or not model.gated_mlp):
        yield "AutoEP splits only gated experts without biases, latent projections or norms of their own"


def idle_overlaps(scenario: Scenario, s: Strategy) -> dict[str, str]:
    """These all-reduce after the last backward, whatever `overlap_comm` says."""
    if s.zero == 0:
        return {"overlap_dp": "zero 0 has no overlap_dp"}
    if calls_for_bf16_optimizer(scenario.job, s.zero):
        return {"overlap_dp": "zero 1 with bf16 weights and fp32 gradients has no overlap_dp; give --no-overlap-dp"}
    return {}


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job = scenario.job
    if s.zero == 0 and job.grad_dtype == "fp32" and job.precision != "fp32":
        yield "fp32 gradients need zero 1 or more"
    if s.zero == 0 and job.optimizer_offload:
        yield "an offloaded optimizer needs zero 1 or more"
    if s.zero < 3 and job.weight_offload:
        yield "offloaded weights need zero 3"
    if s.overlap_dp and s.dp > 1 and s.zero > 0:  # stage 0 is plain DP, and is priced without
        yield from idle_overlaps(scenario, s).values()
    yield from check_dispatch_group(scenario, s)
    yield from _check_experts(scenario.model, s)
    if s.tp > 1 and scenario.model.moe:
        yield "AutoTP is planned only for dense models"


RULES = Rules(
    _check_dense,
    _check_rest,
    check_job=_check_job,
    idle_overlaps=idle_overlaps,
    modules=(),
    overlaps=("dp",),
    degrees=("tp", "ep"),
    hybrid_sharding=False,
    recompute="all",
    finest_recompute="all",
)
