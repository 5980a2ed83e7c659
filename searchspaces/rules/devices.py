"""What a device can run, whichever framework asks. A device of an unknown generation is refused nothing."""

from collections.abc import Iterator

from simulator.scenario import Scenario
from simulator.spec import Strategy

BEFORE_HOPPER = ("volta", "turing", "ampere", "ada")
BEFORE_BLACKWELL = (*BEFORE_HOPPER, "hopper")
# DeepEP and HybridEP need Ampere or later, and NVLink. AMD's devices have ports of DeepEP only.
_WITHOUT_DISPATCHER = {
    "deepep": ("volta", "turing", "ascend"),
    "hybridep": ("volta", "turing", "ascend", "cdna"),
}
# The group sizes for which DeepEP has kernels: a part of a node, or whole nodes of 8 up to this many ranks.
_DEEPEP_NODE = 8
_DEEPEP_MOST_RANKS = 160


def spans_nodes(scenario: Scenario) -> bool:
    """Whether NVLink joins several nodes, as in an NVL72 rack."""
    return scenario.cluster.nvlink_domain > scenario.cluster.gpus_per_node


def check_kernels(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    device = scenario.device
    if job.attention == "flash" and job.attention_kernel == "flash3" and device.generation in BEFORE_HOPPER:
        yield f"FlashAttention 3 needs Hopper, not {device.name}"
    if job.precision == "nvfp4" and device.generation in BEFORE_BLACKWELL:
        yield f"nvfp4 needs Blackwell, not {device.name}"
    if job.precision != "fp8":
        return
    if job.fp8_recipe == "mxfp8" and device.generation in BEFORE_BLACKWELL:
        yield f"mxfp8 needs Blackwell, not {device.name}"
    if job.fp8_recipe == "blockwise" and device.generation in BEFORE_HOPPER:
        yield f"blockwise fp8 needs Hopper or later, not {device.name}"


def check_dispatcher(scenario: Scenario) -> Iterator[str]:
    name = scenario.job.moe_dispatcher
    device = scenario.device
    if not scenario.model.moe or name == "alltoall":
        return
    if device.generation in _WITHOUT_DISPATCHER[name] or device.topology == "pcie":
        yield f"the {name} dispatcher does not run on {device.name}"
    if scenario.job.precision in ("fp16", "fp32"):
        yield f"the {name} dispatcher moves bf16, not {scenario.job.precision}"


def check_dispatch_group(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    """The ranks that a fused dispatcher can join."""
    name = scenario.job.moe_dispatcher
    ranks = strategy.ep * strategy.etp
    if not scenario.model.moe or name == "alltoall":
        return
    if name == "deepep" and ranks == 1:
        yield "the deepep dispatcher needs ep or etp above 1"
    if name == "deepep" and (ranks > _DEEPEP_MOST_RANKS or (ranks % _DEEPEP_NODE and _DEEPEP_NODE % ranks)):
        yield f"the deepep dispatcher joins 2, 4 or a multiple of 8 ranks up to {_DEEPEP_MOST_RANKS}, not {ranks}"
    if name == "hybridep" and spans_nodes(scenario) and ranks > scenario.cluster.nvlink_domain:
        yield f"the hybridep dispatcher cannot join {ranks} ranks across racks of {scenario.cluster.nvlink_domain}"
