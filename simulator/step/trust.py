"""Which parts of a plan no real run has tested, and the range of its step time."""

import math

from simulator.cost.waits import stalls_tp
from simulator.scenario import Scenario
from simulator.spec import Constants, Strategy

SHORT_DOCUMENT_TOKENS = 2048  # below this, uneven micro-batches hardly matter
WIDEST_EXPLAINED_MARGIN = 0.2  # of allocated memory; nanotron's runs fail farther below the capacity, cause unknown
UNVALIDATED_SPREAD = 0.15  # added in quadrature to the 80% interval, for each untested part


def unvalidated(scenario: Scenario) -> tuple[str, ...]:
    """The parts of a scenario that no published run has tested."""
    model = scenario.model
    job = scenario.job
    parts = {
        f"device {scenario.device.name}": not scenario.device_validated,
        f"framework {scenario.framework.name}": not scenario.framework_validated,
        "sub-models": model.encoders,
        "recurrent layers": model.mamba or model.linear_attention,
        "sparse attention": model.sparse_attention or model.compressed_attention,
        "a traced model": model.traced,
        "custom layers": model.measured_layers or scenario.hook.name,
        "frozen weights": model.frozen,
        "offloading": job.optimizer_offload or job.weight_offload or job.activation_offload,
    }
    return tuple(name for name, applies in parts.items() if applies)


def _unvalidated_times(scenario: Scenario) -> tuple[str, ...]:
    """Those that do not widen the margin of memory."""
    job = scenario.job
    cluster = scenario.cluster
    parts = {
        "a margin that only one source's failures call for": scenario.constants.margin_share > WIDEST_EXPLAINED_MARGIN,
        "fp32 matmuls": job.precision == "fp32",
        "experts in a loop": scenario.model.moe and job.expert_kernel == "loop",
        "long packed documents": (job.document_tokens or 0) > SHORT_DOCUMENT_TOKENS,
        "traffic between pods": cluster.pod_oversubscription > 1 and cluster.gpus > (cluster.pod_gpus or cluster.gpus),
    }
    return tuple(name for name, applies in parts.items() if applies)


def unvalidated_plan(scenario: Scenario, strategy: Strategy) -> tuple[str, ...]:
    """Those of the scenario, and those of the strategy."""
    parts = unvalidated(scenario) + _unvalidated_times(scenario)
    shards_gradients = strategy.zero >= 2 and strategy.dp * strategy.cp > 1
    if scenario.model.moe and strategy.ep == 1 and shards_gradients:
        parts += ("experts under ZeRO-2 or 3 without EP",)
    has_fp32_weights = scenario.job.master_weights != "none" and not scenario.job.lora_rank
    is_grouped = scenario.model.moe and scenario.job.expert_kernel == "grouped"
    if is_grouped and has_fp32_weights and scenario.framework.name == "transformers" and strategy.zero == 0:
        parts += ("fp32 experts without FSDP, which autocast leaves in fp32, so that they run far slower",)
    if stalls_tp(scenario, strategy.tp, strategy.pp):
        parts += ("TP in a pipeline between nodes, which stalls in this framework for no known reason",)
    # Before Blackwell, TP overlap wants one hardware queue to the device, and these two want many.
    wants_many_queues = strategy.overlap_ep or shards_gradients
    has_one_queue = scenario.framework.userbuffers and scenario.device.generation != "blackwell"
    if strategy.overlap_tp and strategy.tp > 1 and wants_many_queues and has_one_queue:
        parts += ("TP overlap beside FSDP or EP overlap",)
    return parts


def untested_spread(untested: tuple[str, ...]) -> float:
    """The errors of the untested parts are taken to be independent."""
    return UNVALIDATED_SPREAD * math.sqrt(len(untested))


def step_time_range_s(constants: Constants, step_s: float, untested: tuple[str, ...]) -> tuple[float, float]:
    """An 80% interval. Each side has its own reach, as a cluster can be much slower than expected, but not faster."""
    fast_spread = 2 * constants.time_spread / (1 + constants.time_lopsidedness)
    slow_spread = constants.time_lopsidedness * fast_spread
    fastest_s = step_s / math.exp(math.hypot(fast_spread, untested_spread(untested)))
    slowest_s = step_s * math.exp(math.hypot(slow_spread, untested_spread(untested)))
    return fastest_s, slowest_s
