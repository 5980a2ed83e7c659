# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, gh200, h100-94gb-500w, h100-sxm, h200,
  h800, mi300x, mi325x, mi355x, t4, v100]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan, transformers, transformers-deepspeed]
factors:
  shared: {matmul_efficiency: 0.945, sustained_share: 0.9399, fp8_sustained_share: 1.072, power_exponent: 0.9611, permute_factor: 1.685,
    fp8_share: 0.9898, block_fp8_share: 1.004, fp4_share: 1.019, grouped_share: 1.124, expert_ramp_rows: 1.034, matmul_ramp_depth: 0.8093,
    idle_tile_weight: 0.9747, vendor_attention_efficiency: 0.9937, flash2_efficiency: 0.9439, flash1_efficiency: 1.121, attention_ramp_tokens: 0.8094,
    attention_backward_factor: 1.047, narrow_head_power: 0.6023, fp8_attention_speedup: 1.078, attention_dropout_factor: 1.108,
    memory_efficiency: 1.077, elementwise_factor: 1.292, compile_share: 1.325, score_bytes: 0.7494, unaligned_factor: 1.043,
    loss_factor: 1.376, fp8_cast_factor: 1.182, optimizer_factor: 0.8939, link_efficiency: 0.9909, link_latency_s: 3.163,
    pcie_share: 0.374, network_efficiency: 1.064, network_latency_s: 1.245, ring_step_s: 0.8982, p2p_efficiency: 1.016, all_to_all_share: 1.055,
    ethernet_all_to_all_share: 0.9858, dispatcher_share: 0.8905, proxy_latency_s: 2.99, proxy_message_s: 1.358, tp_exposed: 1.081,
    cp_exposed: 1.749, ep_exposed: 0.9666, ep_cover_share: 0.9559, dp_exposed: 1.017, fsdp_exposed: 1.077, launch_s: 1.051,
    backward_launch_factor: 1.151, collective_launch_factor: 1.163, dropout_launches: 0.6951, cast_launches: 0.4608, plain_launch_share: 0.9528,
    tp_stall_s: 0.9976, module_hooks_s: 1.025, host_sharpness: 1.361, synced_host_sharpness: 1.176, scan_factor: 2.053, offload_exposed: 1.452,
    unit_hooks_s: 0.6898, split_hooks_s: 2.0, graph_share: 1.146, expert_launch_s: 0.7448, step_s: 1.222, routing_imbalance: 1.281,
    bias_imbalance_share: 1.065, straggler_share: 0.7751, cache_slack: 1.017, time_spread: 1.418, time_lopsidedness: 2.023}
  generation ampere: {matmul_efficiency: 1.173, vendor_attention_efficiency: 0.9032, flash2_efficiency: 1.377, flash1_efficiency: 1.102,
    link_efficiency: 1.116, permute_factor: 1.02}
  device a100-sxm-80gb: {matmul_efficiency: 0.9924, sustained_share: 1.02, vendor_attention_efficiency: 1.009, permute_factor: 1.005,
    link_efficiency: 0.9902}
  kernels flash2: {flash2_efficiency: 0.88, elementwise_factor: 1.327, loss_factor: 1.123, tp_exposed: 1.323}
  framework generic: {elementwise_factor: 1.196, loss_factor: 0.7504, flash2_efficiency: 1.03, dp_exposed: 1.03, p2p_efficiency: 0.9553,
    step_s: 1.014, margin_share: 1.0}
  generation volta: {matmul_efficiency: 0.9412, link_efficiency: 0.7703}
  device t4: {matmul_efficiency: 0.9826, sustained_share: 0.9475, link_efficiency: 0.8965}
  framework deepspeed: {elementwise_factor: 0.6934, loss_factor: 1.47, p2p_efficiency: 0.8495, launch_s: 0.7142, step_s: 0.6283,
    margin_share: 1.362}
  generation hopper: {matmul_efficiency: 1.104, fp8_share: 1.041, fp8_cast_factor: 1.022, vendor_attention_efficiency: 1.15,
    flash2_efficiency: 1.303, flash1_efficiency: 1.017, proxy_message_s: 1.455, proxy_latency_s: 1.499, link_efficiency: 1.167,
    permute_factor: 0.7678, expert_launch_s: 1.403}
  device h100-sxm: {matmul_efficiency: 0.9748, sustained_share: 1.06, fp8_sustained_share: 0.9843, fp8_share: 0.9667, vendor_attention_efficiency: 0.9009,
    permute_factor: 1.001, link_efficiency: 1.035, launch_s: 0.9318}
  framework fsdp: {elementwise_factor: 1.241, loss_factor: 0.815, flash2_efficiency: 1.055, tp_exposed: 1.178, dp_exposed: 0.8301,
    fsdp_exposed: 1.045, p2p_efficiency: 1.011, launch_s: 0.9849, step_s: 1.225}
  generation blackwell: {matmul_efficiency: 0.9377, fp8_share: 1.046, fp8_cast_factor: 0.9369, vendor_attention_efficiency: 1.078,
    flash2_efficiency: 0.889, proxy_message_s: 0.9334, proxy_latency_s: 0.9549, link_efficiency: 1.013, permute_factor: 1.907,
    expert_launch_s: 0.4817}
  device b300: {matmul_efficiency: 1.008, sustained_share: 0.9709, fp8_sustained_share: 0.9899, vendor_attention_efficiency: 0.999,
    permute_factor: 0.9891, link_efficiency: 1.004, launch_s: 0.8621}
  kernels vendor: {elementwise_factor: 0.9738, loss_factor: 1.066, tp_exposed: 0.817}
  framework megatron: {elementwise_factor: 1.033, loss_factor: 0.8821, tp_exposed: 0.9085, dp_exposed: 1.181, fsdp_exposed: 0.9075,
    p2p_efficiency: 1.23, launch_s: 1.051, step_s: 1.344, cache_slack: 1.03, margin_share: 2.011}
  device v100: {matmul_efficiency: 1.008, sustained_share: 1.025, link_efficiency: 0.9933, launch_s: 1.002}
  device gb300: {matmul_efficiency: 1.061, sustained_share: 1.015, fp8_sustained_share: 1.048, fp8_share: 1.018, vendor_attention_efficiency: 1.106,
    permute_factor: 0.9374, link_efficiency: 0.9884, launch_s: 1.002}
  device gb200: {matmul_efficiency: 0.97, sustained_share: 1.019, fp8_sustained_share: 0.9874, fp8_share: 0.9756, vendor_attention_efficiency: 1.007,
    permute_factor: 1.17, link_efficiency: 0.9901, launch_s: 1.016}
  device b200: {matmul_efficiency: 0.9537, sustained_share: 0.8733, fp8_sustained_share: 1.059, fp8_share: 1.014, vendor_attention_efficiency: 0.9238,
    permute_factor: 1.083, link_efficiency: 1.023, launch_s: 0.8904}
  generation cdna: {matmul_efficiency: 0.8568, fp8_share: 0.9057, fp8_cast_factor: 1.163, vendor_attention_efficiency: 0.9025,
    flash2_efficiency: 0.5339, link_efficiency: 1.022, permute_factor: 1.089, expert_launch_s: 1.101}
  device mi300x: {matmul_efficiency: 0.9688, sustained_share: 0.8898, fp8_sustained_share: 0.9787, fp8_share: 0.9905, link_efficiency: 1.027,
    launch_s: 0.9696}
  framework transformers-deepspeed: {elementwise_factor: 0.911, loss_factor: 0.9812, flash2_efficiency: 1.073, fsdp_exposed: 1.026,
    launch_s: 1.046, step_s: 0.9658}
  framework transformers: {elementwise_factor: 1.193, loss_factor: 1.149, flash2_efficiency: 0.8944, fsdp_exposed: 1.168,
    launch_s: 0.7971, step_s: 1.088, margin_share: 1.238}
  device a100-sxm-40gb: {matmul_efficiency: 1.027, sustained_share: 1.045, vendor_attention_efficiency: 0.8987, link_efficiency: 1.06,
    launch_s: 1.188, ring_margin_gib: 5.878}
  device gh200: {matmul_efficiency: 0.9754, sustained_share: 0.9207, vendor_attention_efficiency: 0.9817, launch_s: 1.048}
  generation ascend: {matmul_efficiency: 1.144, vendor_attention_efficiency: 0.9788, link_efficiency: 0.9549, permute_factor: 1.037}
  device ascend-910b: {matmul_efficiency: 1.022, sustained_share: 1.066, vendor_attention_efficiency: 0.9923, permute_factor: 1.009,
    link_efficiency: 0.9797}
  framework mindspeed: {elementwise_factor: 0.9423, loss_factor: 1.269, tp_exposed: 0.8992, dp_exposed: 0.9935, p2p_efficiency: 1.011,
    launch_s: 1.003, step_s: 1.01}
  device h200: {matmul_efficiency: 0.9574, sustained_share: 1.022, fp8_sustained_share: 1.003, fp8_share: 0.9568, vendor_attention_efficiency: 0.9385,
    link_efficiency: 1.082}
  framework nanotron: {elementwise_factor: 1.11, loss_factor: 0.9539, tp_exposed: 1.211, dp_exposed: 1.002, p2p_efficiency: 0.9964,
    launch_s: 1.649, step_s: 1.004, margin_share: 13.09}
  device mi355x: {matmul_efficiency: 0.9892, sustained_share: 0.9594, vendor_attention_efficiency: 0.9767, permute_factor: 1.021,
    link_efficiency: 0.9796, launch_s: 1.007}
  device mi325x: {matmul_efficiency: 1.018, sustained_share: 1.072, fp8_sustained_share: 0.9859, fp8_share: 0.9937, vendor_attention_efficiency: 0.9867,
    link_efficiency: 1.003}
  device h100-94gb-500w: {matmul_efficiency: 1.02, sustained_share: 0.9889, fp8_sustained_share: 1.019, fp8_share: 1.008,
    link_efficiency: 0.8974}
  framework torchtitan: {elementwise_factor: 1.068, loss_factor: 1.272, flash2_efficiency: 0.8436, tp_exposed: 0.927, dp_exposed: 1.012,
    fsdp_exposed: 0.9477, step_s: 0.9914}
  device h800: {matmul_efficiency: 0.9951, sustained_share: 1.055, fp8_share: 0.9814, vendor_attention_efficiency: 0.952,
    permute_factor: 0.9348, link_efficiency: 1.065, launch_s: 1.13}
  device a100-pcie-80gb: {matmul_efficiency: 1.007, sustained_share: 1.02, vendor_attention_efficiency: 1.063}
  device h20: {matmul_efficiency: 1.1, fp8_share: 1.1, vendor_attention_efficiency: 1.331}
  generation ada: {matmul_efficiency: 0.8435, fp8_share: 1.003}
  device l40s: {matmul_efficiency: 0.9731}
