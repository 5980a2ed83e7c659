"""How far the fit may move each constant: the standard deviation of its log factor, by kind of scope."""

# `pass_s`, `pass_launch_s` and `blocking_launch_factor` stay as set. Pairs of runs on one host show them. Across
# operators they are confused with the speed of the host, and a fit that drops them picks too many chunks.
SHARED = {
    "matmul_efficiency": 0.1,
    "sustained_share": 0.07,
    "fp8_sustained_share": 0.07,
    "power_exponent": 0.3,
    "permute_factor": 0.3,
    "fp8_share": 0.1,
    "block_fp8_share": 0.07,
    "fp4_share": 0.15,
    "grouped_share": 0.1,
    "expert_ramp_rows": 0.4,
    "matmul_ramp_depth": 0.5,
    "idle_tile_weight": 0.5,
    "vendor_attention_efficiency": 0.15,
    "flash2_efficiency": 0.15,
    "flash1_efficiency": 0.3,
    "attention_ramp_tokens": 0.4,
    "attention_backward_factor": 0.1,
    "narrow_head_power": 0.4,
    "fp8_attention_speedup": 0.1,
    "attention_dropout_factor": 0.1,
    "memory_efficiency": 0.05,
    "elementwise_factor": 0.3,
    "compile_share": 0.3,
    "score_bytes": 0.25,
    "unaligned_factor": 0.3,
    "loss_factor": 0.4,
    "fp8_cast_factor": 0.5,
    "optimizer_factor": 0.3,
    "link_efficiency": 0.15,
    "link_latency_s": 0.4,
    "pcie_share": 0.3,
    "network_efficiency": 0.04,
    "network_latency_s": 0.7,
    "ring_step_s": 0.5,
    "p2p_efficiency": 0.3,
    "all_to_all_share": 0.1,
    "ethernet_all_to_all_share": 0.2,
    "dispatcher_share": 0.15,
    "proxy_latency_s": 0.7,
    "proxy_message_s": 0.5,
    "tp_exposed": 0.3,
    "cp_exposed": 0.4,
    "ep_exposed": 0.07,
    "dp_exposed": 0.4,
    "fsdp_exposed": 0.4,
    "launch_s": 0.4,
    "backward_launch_factor": 0.15,
    "collective_launch_factor": 0.25,
    "dropout_launches": 0.5,
    "plain_launch_share": 0.3,
    "tp_stall_s": 0.5,
    "module_hooks_s": 0.3,
    "host_sharpness": 0.3,
    "synced_host_sharpness": 0.3,
    "scan_factor": 0.4,
    "offload_exposed": 0.3,
    "sharded_update_s": 0.5,
    "graph_share": 0.4,
    "expert_launch_s": 0.4,
    "step_s": 0.7,
    "routing_imbalance": 0.12,
    "bias_imbalance_share": 0.2,
    "straggler_share": 0.4,
    "cache_slack": 0.3,
    # Fragmentation, the context and communicators are known from dry runs and direct readings, and are not fitted.
    # A failed run may have had another cause, so what it leaves unexplained should widen only the margin.
}
GENERATION = {
    "matmul_efficiency": 0.1,
    "fp8_share": 0.1,
    "fp8_cast_factor": 0.4,
    "vendor_attention_efficiency": 0.2,
    "flash2_efficiency": 0.25,
    "flash1_efficiency": 0.3,
    "proxy_message_s": 0.5,  # a generation of devices comes with one of NICs
    "proxy_latency_s": 0.4,
    "link_efficiency": 0.15,
    "permute_factor": 0.3,
    "expert_launch_s": 0.4,
}
DEVICE = {
    "matmul_efficiency": 0.04,
    "sustained_share": 0.07,
    "fp8_sustained_share": 0.06,
    "fp8_share": 0.04,
    "vendor_attention_efficiency": 0.12,
    "permute_factor": 0.15,
    "link_efficiency": 0.1,
    "ring_margin_gib": 1.0,
    "launch_s": 0.1,  # a device comes with its host
}
KERNELS = {"flash2_efficiency": 0.1, "elementwise_factor": 0.3, "loss_factor": 0.3, "tp_exposed": 0.3}
FRAMEWORK = {
    "elementwise_factor": 0.3,
    "loss_factor": 0.4,
    "flash2_efficiency": 0.1,
    "tp_exposed": 0.3,
    "dp_exposed": 0.4,
    "fsdp_exposed": 0.4,
    "p2p_efficiency": 0.3,
    "launch_s": 0.25,
    "step_s": 0.5,
    "cache_slack": 0.4,
    "margin_share": 0.6,
}
# Each source's cluster is a little faster or slower for reasons that no field records. The fit allows for that,
# so that it does not bend the physics to it, and then drops these factors.
SOURCE = {"time_scale": 0.012}
SPREADS = {
    "shared": SHARED,
    "generation": GENERATION,
    "device": DEVICE,
    "kernels": KERNELS,
    "framework": FRAMEWORK,
    "source": SOURCE,
}
# The runs of one source share their errors, so together they count as at most this many independent ones.
SOURCE_WEIGHT = {"main": 30, "extra": 6}
STEP_NOISE = 0.05  # how far a step time lies from the best that these terms can do, as a log ratio
