"""Every fitted number of the simulator. The defaults are the priors that the fit starts from."""

from collections.abc import Mapping
from typing import NamedTuple


class Constants(NamedTuple):
    # Kernels. An efficiency is a share of the datasheet's rate.
    matmul_efficiency: float = 0.75
    sustained_share: float = 0.95  # of a benchmark's rate, that hours of training keep up
    fp8_sustained_share: float = 0.95
    power_exponent: float = 0.45  # the clock follows a power cap to this power, as voltage falls with it
    fp8_share: float = 0.9  # of the 16-bit efficiency
    block_fp8_share: float = 0.92  # of the per-tensor efficiency
    fp4_share: float = 0.65  # of the 16-bit efficiency, with NVFP4's Hadamard transforms and stochastic rounding
    grouped_share: float = 0.9
    expert_ramp_rows: float = 150  # the rows an expert at which a grouped matmul reaches half its rate
    matmul_ramp_depth: float = 100  # the prologue and epilogue of a tile, as extra inner dimension
    idle_tile_weight: float = 0.25  # how much of a part-filled wave is lost
    kernel_floor_s: float = 4e-6
    vendor_attention_efficiency: float = 0.6
    flash2_efficiency: float = 0.6  # on an A100
    flash1_efficiency: float = 0.35
    attention_ramp_tokens: float = 800  # the span at which attention reaches half its rate
    attention_backward_factor: float = 2.9
    narrow_head_power: float = 0.5  # the rate falls as (width / 128) to this power
    fp8_attention_speedup: float = 1.3
    attention_dropout_factor: float = 1.15  # on a fused kernel's time, for drawing the mask
    memory_efficiency: float = 0.8
    elementwise_factor: float = 1.5  # traffic against perfectly fused kernels
    compile_share: float = 0.6  # of that traffic, left after compiling
    score_bytes: float = 13  # forward traffic for each score of unfused attention
    unaligned_factor: float = 2  # on that traffic, when the head width is no multiple of 8
    permute_factor: float = 1.2  # as elementwise_factor, for sorting tokens to their experts
    scan_factor: float = 3  # and for a chunked scan, which is several kernels with small matmuls in them
    loss_factor: float = 1
    fp8_cast_factor: float = 1
    optimizer_factor: float = 1.3
    # Links
    link_efficiency: float = 0.7
    link_latency_s: float = 16e-6
    pcie_share: float = 0.7  # of that efficiency, where devices share bridges and copy through the host
    network_efficiency: float = 0.8
    network_latency_s: float = 20e-6  # grows with the root of the nodes, between a tree and a ring
    peer_latency_s: float = 3e-6  # for each remote node, or rank of a rack, that a small message must visit in turn
    ring_step_s: float = 10e-6  # for each rank of a ring that leaves the fabric
    p2p_efficiency: float = 0.6
    all_to_all_share: float = 0.95  # of a ring's efficiency between nodes
    ethernet_all_to_all_share: float = 0.75  # of that, where many senders congest one receiver
    dispatcher_share: float = 0.9  # of the link's rate, for a fused dispatcher on its few compute units
    proxy_latency_s: float = 5e-4  # for each exchange of a fused dispatcher whose messages the host posts
    proxy_message_s: float = 3e-7  # and for each of those messages
    # The share of overlapped traffic that still costs time, mostly by taking compute units
    tp_exposed: float = 0.55
    cp_exposed: float = 0.4
    ep_exposed: float = 0.3  # HybridEP takes 32 of about 150 compute units, and memory bandwidth too
    # EP overlap sets each of a layer's four exchanges beside one piece of its kernels, and the pieces are uneven.
    ep_cover_share: float = 0.7  # of the kernels, behind which an exchange can hide
    dp_exposed: float = 0.2
    fsdp_exposed: float = 0.1
    offload_exposed: float = 0.4  # of the copies of activations to the host and back
    # The host
    launch_s: float = 90e-6  # for each operator of a forward, in a vendor's library
    plain_launch_share: float = 0.5  # of that, in plain PyTorch, whose modules do far less in Python
    collective_launch_factor: float = 1.4  # on that, for a collective
    dropout_launches: float = 4  # more in a layer with dropout, which switches the random generator's state
    cast_launches: float = 1  # more for a matmul in fp8, which first casts its input
    backward_launch_factor: float = 1.3
    blocking_launch_factor: float = 1.25  # on the launches, in a pipeline whose sends block
    graph_share: float = 0.2  # of the launches that a layer's CUDA graph holds, left over
    expert_launch_s: float = 30e-6  # for each local expert's matmul
    module_hooks_s: float = 8e-3  # in each pass of a layer, for DeepSpeed's ZeRO-3 to fetch weights module by module
    unit_hooks_s: float = 1e-3  # likewise, for PyTorch's FSDP to gather, copy out and free a layer's weights
    split_hooks_s: float = 4e-3  # likewise, for the wrappers by which the Hugging Face Trainer splits a sequence
    host_sharpness: float = 6  # see `overlap.with_launches_s`
    synced_host_sharpness: float = 3  # the same, where the host waits for the router's token counts in each layer
    pass_s: float = 4e-4  # for each stage's forward or backward, during which the device stands still
    pass_launch_s: float = 1e-3  # and the host's work for it, which a busy device hides: data, sends and autograd
    step_s: float = 0.02
    # Waiting for the slowest rank
    routing_imbalance: float = 1.0  # standard deviation over mean of many experts' loads, under an auxiliary loss
    bias_imbalance_share: float = 0.26  # of that, under a router bias
    straggler_share: float = 0.004  # for each doubling of the nodes
    tp_stall_s: float = 2.5e-3  # a layer and TP rank, under `pipeline_stalls_tp`; its cause is not known
    time_scale: float = 1  # a slowdown that no term explains; only a calibration moves it
    # Memory
    cache_slack: float = 0.035  # the least that is reserved above allocated, when there is room
    fragmentation: float = 0.01  # what the allocator cannot give back, when there is none
    context_gib: float = 0.7
    communicator_gib: float = 0.48  # for each group of ranks that exchange data
    ring_margin_gib: float = 1.0  # in the margin of `safe` under ring CP, where runs have failed that should fit
    margin_share: float = 0.03  # of allocated memory, in the margin of `safe`
    memory_scale: float = 1  # as time_scale, for allocated memory
    # The 80% interval of the step time, for a cluster that the fit has not seen
    time_spread: float = 0.11  # half its width, as a log ratio
    time_lopsidedness: float = 1  # how many times farther it reaches to the slow side than to the fast one
    # Retired: a stored calibration may name it, and it changes nothing
    ring_stall_share: float = 1

    def scaled(self, factors: Mapping[str, float]) -> "Constants":
        return self._replace(**{name: getattr(self, name) * factor for name, factor in factors.items()})
