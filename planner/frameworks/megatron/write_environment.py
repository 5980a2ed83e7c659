"""The environment that a Megatron plan needs. The values are those of Megatron-Bridge's performance recipes."""

from planner.frameworks.writing.environment import allocator
from planner.frameworks.writing.target import Run
from searchspaces.rules.devices import spans_nodes

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_MANY_QUEUES = "32"
_NORM_SM_MARGIN = "20"  # compute units that a norm leaves to the dispatcher, so that neither waits for the other


def environment(run: Run) -> dict[str, str]:
    job, strategy = run.job, run.strategy
    env = _queues(run) | _graphs_and_allocator(run)
    if strategy.overlap_tp and strategy.tp > 1 and not run.scenario.device.has_multicast:
        env["UB_SKIPMC"] = "1"  # or Transformer Engine stops at start-up
    if job.activation_offload:
        env["NVTE_CPU_OFFLOAD_V1"] = "1"
    if job.moe_dispatcher != "alltoall":
        env["NCCL_NVLS_ENABLE"] = "0"  # its buffers take memory for collectives that such a job barely uses
    if job.moe_dispatcher == "hybridep":
        env |= _hybridep(run)
    return env


def _queues(run: Run) -> dict[str, str]:
    """How many kernels the device may have waiting side by side. CUDA's default is 8."""
    strategy = run.strategy
    if run.scenario.device.generation.startswith("blackwell") or strategy.zero >= 2 or strategy.overlap_ep:
        return {CONNECTIONS: _MANY_QUEUES}  # FSDP refuses 1
    if strategy.tp * strategy.cp > 1:
        return {CONNECTIONS: "1"}  # one queue makes a collective start ahead of the matmul that it overlaps
    if run.job.moe_dispatcher != "alltoall":
        return {CONNECTIONS: _MANY_QUEUES}
    return {}


def _graphs_and_allocator(run: Run) -> dict[str, str]:
    job = run.job
    if not job.cuda_graphs:
        return allocator(run)
    env = {"NCCL_GRAPH_REGISTER": "0"}  # NCCL cannot register expandable segments
    if job.cuda_graph_scope == "layers":
        return allocator(run) | env
    env["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "0"
    if run.model.moe:
        env["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] = "1"
    return allocator(run, "graph_capture_record_stream_reuse:True") | env


def _hybridep(run: Run) -> dict[str, str]:
    domain = run.scenario.cluster.nvlink_domain
    ranks = run.strategy.ep * run.strategy.etp
    return {
        "NVLINK_DOMAIN_SIZE": str(domain),
        "USE_MNNVL": "1" if spans_nodes(run.scenario) else "0",
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(min(ranks, domain)),
        "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": "128",
        "NVTE_FWD_LAYERNORM_SM_MARGIN": _NORM_SM_MARGIN,
        "NVTE_BWD_LAYERNORM_SM_MARGIN": _NORM_SM_MARGIN,
    }
