"""Which parts of a plan no real run has tested, and the range of its step time."""

import math

from simulator.cost.waits import stalls_tp
from simulator.scenario import Scenario
from simulator.spec import Strategy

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
        "custom layers": model.measured_layers or scenario.hook.name,
        "frozen weights": model.frozen or job.lora_rank,
        "offloading": job.optimizer_offload or job.activation_offload,
        "bf16 optimizer state": job.optimizer_dtype == "bf16",
        "chunked cross-entropy": job.cross_entropy_chunks > 1,
    }
    return tuple(name for name, applies in parts.items() if applies)


def unvalidated_plan(scenario: Scenario, strategy: Strategy) -> tuple[str, ...]:
    """Those of the scenario, and those of the strategy."""
    parts = unvalidated(scenario)
    shards_gradients = strategy.zero >= 2 and strategy.dp * strategy.cp > 1
    if scenario.model.moe and strategy.ep == 1 and shards_gradients:
        parts += ("experts under ZeRO-2 or 3 without EP",)
    if stalls_tp(scenario, strategy.tp, strategy.pp):
        parts += ("TP in a pipeline between nodes, which stalls in this framework for no known reason",)
    # Before Blackwell, TP overlap wants one hardware queue to the device, and these two want many.
    wants_many_queues = strategy.overlap_ep or shards_gradients
    has_one_queue = scenario.framework.userbuffers and scenario.device.generation != "blackwell"
    if strategy.overlap_tp and strategy.tp > 1 and wants_many_queues and has_one_queue:
        parts += ("TP overlap beside FSDP or EP overlap",)
    return parts


def step_time_range_s(scenario: Scenario, step_s: float, untested: tuple[str, ...]) -> tuple[float, float]:
    """An 80% interval. It is lopsided, as a stranger's cluster is more often slower than faster."""
    constants = scenario.constants
    fast_spread = 2 * constants.time_spread / (1 + constants.time_lopsidedness)
    slow_spread = constants.time_lopsidedness * fast_spread
    untested_spread = UNVALIDATED_SPREAD * math.sqrt(len(untested))
    fastest_s = step_s / math.exp(math.hypot(fast_spread, untested_spread))
    slowest_s = step_s * math.exp(math.hypot(slow_spread, untested_spread))
    return fastest_s, slowest_s
