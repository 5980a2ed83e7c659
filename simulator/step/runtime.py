"""Device memory that PyTorch's allocator never sees: the context, NCCL's buffers, and other libraries' own."""

from simulator.arithmetic import ceil_div
from simulator.cost.grid import Grid
from simulator.layers.shard import FP8, WORD
from simulator.scenario import Scenario
from simulator.spec import GIB

# NCCL takes about 9 MiB for each channel of each connection. With NVLink's dozens of channels, reports put a
# communicator at 0.35 to 0.65 GiB (NVIDIA/nccl issue 964, and aiconfigurator). That is `Constants.communicator_gib`.
FIRST_COLLECTIVE_COMMUNICATORS = 2  # it also loads NCCL's kernels: 1.45 GiB in all
# An all-to-all connects to each peer on every channel: 3.3 GB for 7 peers (issue 1685), or a communicator's worth
# each. With more peers than that, each gets fewer channels.
MOST_COSTLY_PEERS = 7
PCIE_CHANNEL_SHARE = 0.25  # without NVLink it opens only a few channels

# For TP overlap, Transformer Engine registers a whole hidden state for each of a layer's collectives (`initialize_ub`).
GATHER_BUFFERS = 8
SCATTER_BUFFERS = 4

# DeepEP's ring buffers, at its default of 20 compute units: so many tokens for each channel and peer.
DEEPEP_CHANNELS = 10
DEEPEP_NVLINK_TOKENS = 512
DEEPEP_RDMA_TOKENS = 2 * 128  # to send, and to receive


def communicators(scenario: Scenario, grid: Grid, pp: int) -> int:
    """The groups with which one rank exchanges data. NCCL allocates buffers for each, when it is first used."""
    replicas = scenario.cluster.gpus // (grid.dense.tp * pp)  # gradients are summed over DP and CP together
    count = 0
    if grid.dense.tp > 1:
        count += 1
    if replicas > 1:
        count += 1
    if pp > 1:  # a neighbour on each side
        count += 2
    if grid.dense.cp > 1:  # its own group, and the replicas regrouped without it
        count += 2
    if grid.experts.ep > 1:  # likewise
        count += 2
    return count


def runtime_bytes(scenario: Scenario, grid: Grid, pp: int) -> float:
    constants = scenario.constants
    count: float = communicators(scenario, grid, pp)
    if count:
        count += FIRST_COLLECTIVE_COMMUNICATORS
    if scenario.job.moe_dispatcher == "alltoall":
        count += _further_peers(grid.experts.ep)
    if grid.dense.cp_mode == "a2a":
        count += _further_peers(grid.dense.cp)
    if scenario.device.topology == "pcie":
        count *= PCIE_CHANNEL_SHARE
    own_bytes = _dispatcher_bytes(scenario, grid) + _tp_overlap_bytes(scenario, grid)
    return GIB * (constants.context_gib + constants.communicator_gib * count) + own_bytes


def _tp_overlap_bytes(scenario: Scenario, grid: Grid) -> float:
    job = scenario.job
    dense = grid.dense
    if not (dense.overlap_tp and dense.tp > 1 and scenario.framework.userbuffers) or scenario.model.mla:
        return 0.0
    gathered_width = FP8 if job.precision == "fp8" else WORD
    values = dense.micro_batch * job.seq_len / dense.cp * scenario.model.hidden
    return (GATHER_BUFFERS * gathered_width + SCATTER_BUFFERS * WORD) * values


def _further_peers(ranks: int) -> int:
    """The group's own communicator pays for the first."""
    return max(0, min(ranks - 1, MOST_COSTLY_PEERS) - 1)


def _dispatcher_bytes(scenario: Scenario, grid: Grid) -> float:
    job = scenario.job
    ep = grid.experts.ep
    if ep == 1 or job.moe_dispatcher == "alltoall":
        return 0.0
    token_bytes = WORD * scenario.model.hidden
    near_ranks = min(ep, scenario.cluster.nvlink_domain)
    if job.moe_dispatcher == "hybridep":  # sized for the worst case, in which every rank's tokens all come here
        tokens = grid.dense.micro_batch * job.seq_len / grid.dense.cp / grid.dense.tp
        return token_bytes * tokens * ep
    tokens = DEEPEP_NVLINK_TOKENS * near_ranks
    if ep > near_ranks:
        tokens += DEEPEP_RDMA_TOKENS * ceil_div(ep, near_ranks)
    return token_bytes * DEEPEP_CHANNELS * tokens
