"""Keys of the job that decide speed and change no numerics, which a search turns where the input leaves them open.

To search one more, add a `Knob` to `KNOBS`. The simulator must price its keys, and the exports must write them.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from searchspaces.rules.trainer import loss_needs_logits
from simulator.scenario import Scenario
from simulator.spec import GIB, Cluster, Job

# What a knob can change. The narrower it is, the more work its choices share in a search.
Reach = Literal[
    "layers",  # anything in any layer
    "launches",  # it saves the host's time, and neither the device's time nor memory
    "experts",  # only the routed experts, and only under expert parallelism
    "activations",  # each choice saves more activation memory than the one before, and is no faster
    "last resort",  # tried, in order, only if nothing else fits
]
OFFLOAD_SHARES = (0.25, 0.5, 0.75, 1.0)
USABLE_HOST_SHARE = 0.8  # of a node's memory; the rest is for the system and the data loaders
DISPATCHER_LIBRARIES = {"deepep": "DeepEP", "hybridep": "HybridEP"}
DEEPEP_NETWORKS = ("infiniband", "roce")  # both libraries reach other nodes by NVSHMEM or verbs, over RDMA


class Choice(NamedTuple):
    name: str  # in a study's parameters
    words: str
    settings: tuple[tuple[str, Any], ...]  # keys of the job or of the strategy, and their values
    library: str | None = None  # that has to be installed beside the framework


Choices = tuple[Choice, ...]  # at most one of each knob, in the order of `KNOBS`; none leaves the job as it is


class Knob(NamedTuple):
    name: str
    keys: tuple[str, ...]  # an input that states any of them fixes the knob
    reach: Reach
    choices: Callable[[Scenario], list[Choice]]  # those that may help; the framework and its export can refuse them


def _choice(name: str, words: str, library: str | None = None, **settings: Any) -> Choice:
    return Choice(name, words, tuple(settings.items()), library)


def _kernels(scenario: Scenario) -> list[Choice]:
    if not scenario.framework.hugging_face:
        return [_choice("fused-loss", "the fused loss", fused_cross_entropy=True, loss_kernel="best")]
    # The trainers have one switch for all of Liger's kernels.
    loss = {} if loss_needs_logits(scenario.job) else {"fused_cross_entropy": True, "loss_kernel": "linear"}
    return [_choice("liger", "Liger's kernels", "liger-kernel", fused_kernels=True, **loss)]


GRAPHS = _choice("graphs", "CUDA graphs", cuda_graphs=True)


def _graphs_fuse_experts(scenario: Scenario) -> bool:
    """A graph of the step runs the experts on other kernels, so it changes more than the host's time."""
    return scenario.job.cuda_graph_scope == "step" and scenario.model.moe is not None


def _graphs(scenario: Scenario) -> list[Choice]:
    return [] if _graphs_fuse_experts(scenario) else [GRAPHS]


def _graphs_of_experts(scenario: Scenario) -> list[Choice]:
    return [GRAPHS] if _graphs_fuse_experts(scenario) else []


def _dispatchers(scenario: Scenario) -> list[Choice]:
    cluster = scenario.cluster
    has_network = cluster.gpus <= cluster.nvlink_domain or cluster.network in DEEPEP_NETWORKS
    if not scenario.model.moe:
        return []
    choices = [_choice("alltoall", "the plain all-to-all", moe_dispatcher="alltoall")]
    if scenario.model.numerics.router_fp32 is False:  # the fused ones take only an fp32 router's weights
        return choices
    for name, library in DISPATCHER_LIBRARIES.items():
        if name in scenario.device.dispatchers and has_network:
            choices.append(_choice(name, f"the {library} dispatcher", library, moe_dispatcher=name))
    return choices


def offloaded(share: float) -> Choice:
    amount = "all" if share == 1 else f"{share:.0%} of the"
    words = f"{amount} activations offloaded to the host"
    return _choice(f"offload-{share:g}", words, activation_offload=True, activation_offload_share=share)


def _activation_offloads(scenario: Scenario) -> list[Choice]:
    if scenario.framework.hugging_face:  # the trainers offload all or nothing
        return [offloaded(1.0)]
    layers = scenario.model.layers
    whole_layers = sorted({max(1, round(share * layers)) for share in OFFLOAD_SHARES})
    return [offloaded(count / layers) for count in whole_layers]


def host_room_bytes(scenario: Scenario) -> float:
    """The most that a search offloads from one GPU of its own accord.

    If the input does not give a node's memory, it is the GPU's own size, which every usual server has for each GPU.
    """
    cluster = scenario.cluster
    if cluster.host_memory_gib is None:
        return GIB * scenario.device.memory_gib
    return USABLE_HOST_SHARE * host_bytes_a_gpu(cluster)


def host_bytes_a_gpu(cluster: Cluster) -> float:
    assert cluster.host_memory_gib is not None
    return GIB * cluster.host_memory_gib / min(cluster.gpus, cluster.gpus_per_node)


def _state_offloads(scenario: Scenario) -> list[Choice]:
    return [
        _choice("optimizer", "the optimizer offloaded to the host", optimizer_offload=True),
        _choice("weights", "optimizer and weights offloaded to the host", optimizer_offload=True, weight_offload=True),
    ]


def _gradient_sync(scenario: Scenario) -> list[Choice]:
    """Only ever turned on. Off sends less, but Accelerate then adds up the micro-batches' gradients in 16 bits."""
    if scenario.framework.data_parallel != "pytorch":
        return []
    return [_choice("sync", "gradients reduced after each micro-batch", sync_each_batch=True)]


def _loader_mask(scenario: Scenario) -> list[Choice]:
    return [_choice("no-mask", "no attention mask from the data loader", dataloader_mask=False)]


ACTIVATION_OFFLOAD = Knob("activation_offload", ("activation_offload",), "activations", _activation_offloads)
KNOBS = (
    Knob("kernels", ("fused_cross_entropy", "loss_kernel", "fused_kernels"), "layers", _kernels),
    Knob("gradient_sync", (), "layers", _gradient_sync),  # no key fixes it: a trainer's default is seldom a decision
    Knob("dataloader_mask", ("dataloader_mask",), "layers", _loader_mask),
    Knob("cuda_graphs", ("cuda_graphs",), "launches", _graphs),
    Knob("cuda_graphs", ("cuda_graphs",), "layers", _graphs_of_experts),
    Knob("moe_dispatcher", ("moe_dispatcher",), "experts", _dispatchers),
    ACTIVATION_OFFLOAD,
    Knob("state_offload", ("optimizer_offload", "weight_offload"), "last resort", _state_offloads),
)


def job_settings(choices: Iterable[Choice]) -> dict[str, Any]:
    return {key: value for choice in choices for key, value in choice.settings if key in _JOB_KEYS}


def strategy_settings(choices: Iterable[Choice]) -> dict[str, Any]:
    return {key: value for choice in choices for key, value in choice.settings if key not in _JOB_KEYS}


def with_choices(scenario: Scenario, choices: Iterable[Choice]) -> Scenario:
    return replace(scenario, job=scenario.job.replace(**job_settings(choices)))


def changes(choice: Choice, job: Job) -> bool:
    return any(getattr(job, key) != value for key, value in job_settings([choice]).items())


_JOB_KEYS = frozenset(Job.model_fields)
