# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
factors:
  shared: {matmul_efficiency: 0.9716, sustained_share: 0.969, fp8_sustained_share: 1.037, power_exponent: 1.124, permute_factor: 0.7716,
    fp8_share: 0.9969, block_fp8_share: 0.984, grouped_share: 1.053, matmul_ramp_depth: 1.381, idle_tile_weight: 1.184, vendor_attention_efficiency: 0.963,
    flash2_efficiency: 0.9534, flash1_efficiency: 1.028, attention_ramp_tokens: 0.8557, attention_backward_factor: 1.004,
    narrow_head_power: 0.5872, memory_efficiency: 1.114, elementwise_factor: 1.215, compile_share: 1.073, score_bytes: 0.831,
    unaligned_factor: 1.047, loss_factor: 1.144, fp8_cast_factor: 1.322, optimizer_factor: 0.939, link_efficiency: 1.044,
    link_latency_s: 3.011, network_efficiency: 1.052, network_latency_s: 0.8773, p2p_efficiency: 1.061, all_to_all_share: 1.059,
    dispatcher_share: 0.5739, tp_exposed: 0.9472, cp_exposed: 0.7956, ep_exposed: 0.9913, dp_exposed: 1.268, fsdp_exposed: 1.041,
    launch_s: 1.15, graph_share: 1.037, expert_launch_s: 0.9288, pass_s: 0.9142, step_s: 1.056, routing_imbalance: 1.283,
    ring_stall_share: 3.531, straggler_share: 1.259, cache_slack: 0.949, fragmentation: 0.7515, context_gib: 0.9675, communicator_gib: 1.298,
    time_spread: 0.902}
  generation ampere: {matmul_efficiency: 1.132, vendor_attention_efficiency: 0.941, flash2_efficiency: 1.818, flash1_efficiency: 1.392,
    link_efficiency: 1.03}
  device a100-sxm-80gb: {matmul_efficiency: 0.9928, sustained_share: 1.015, link_efficiency: 0.9736, launch_s: 1.027}
  kernels flash2: {elementwise_factor: 1.238, loss_factor: 0.9397, tp_exposed: 1.191, launch_s: 0.9868}
  framework generic: {elementwise_factor: 1.341, loss_factor: 0.9655, flash2_efficiency: 1.01, dp_exposed: 0.9974, p2p_efficiency: 1.023,
    launch_s: 1.015, pass_s: 1.121, step_s: 1.002, fragmentation: 0.9819, margin_share: 1.284, communicator_gib: 0.9964}
  framework deepspeed: {elementwise_factor: 0.6837, loss_factor: 0.8481, p2p_efficiency: 0.8836, launch_s: 0.6268, pass_s: 0.9102,
    step_s: 0.6743, fragmentation: 1.634, margin_share: 1.159, communicator_gib: 1.018}
  generation hopper: {matmul_efficiency: 1.056, fp8_share: 1.063, fp8_cast_factor: 1.277, vendor_attention_efficiency: 1.211,
    flash2_efficiency: 0.9071, flash1_efficiency: 0.7544, link_efficiency: 1.16, permute_factor: 1.034, expert_launch_s: 1.124}
  device h100-sxm: {matmul_efficiency: 0.9517, sustained_share: 1.042, fp8_sustained_share: 0.998, fp8_share: 0.9833, vendor_attention_efficiency: 0.9351,
    permute_factor: 1.034, link_efficiency: 1.048, launch_s: 0.968, expert_launch_s: 1.124}
  kernels vendor: {elementwise_factor: 0.9815, loss_factor: 1.148, tp_exposed: 0.795, launch_s: 1.049}
  framework megatron: {elementwise_factor: 1.008, loss_factor: 0.8553, tp_exposed: 0.7907, dp_exposed: 1.275, fsdp_exposed: 0.9363,
    p2p_efficiency: 1.204, launch_s: 1.19, pass_s: 0.8485, step_s: 1.181, cache_slack: 1.108, fragmentation: 0.2725, margin_share: 6.198,
    communicator_gib: 1.126}
  device a100-sxm-40gb: {matmul_efficiency: 1.03, sustained_share: 1.076, vendor_attention_efficiency: 0.9377, link_efficiency: 1.04,
    launch_s: 1.278}
  framework fsdp: {elementwise_factor: 1.092, loss_factor: 1.013, flash2_efficiency: 0.9786, dp_exposed: 1.009, fsdp_exposed: 1.043,
    pass_s: 1.014, step_s: 1.201}
  generation blackwell: {matmul_efficiency: 0.9415, fp8_share: 1.019, fp8_cast_factor: 0.8172, vendor_attention_efficiency: 1.11,
    flash2_efficiency: 0.432, link_efficiency: 0.9737, permute_factor: 0.7227, expert_launch_s: 0.8259}
  device gb300: {matmul_efficiency: 1.057, sustained_share: 1.001, fp8_sustained_share: 1.036, fp8_share: 1.014, vendor_attention_efficiency: 1.077,
    permute_factor: 0.8544, link_efficiency: 0.9827, launch_s: 0.8821, expert_launch_s: 0.8586}
  device gb200: {matmul_efficiency: 0.9628, sustained_share: 1.077, fp8_sustained_share: 0.9825, fp8_share: 0.9833, vendor_attention_efficiency: 1.035,
    permute_factor: 0.8487, link_efficiency: 0.9815, launch_s: 0.7714, expert_launch_s: 0.6527}
  device b300: {matmul_efficiency: 1.016, sustained_share: 0.9973, fp8_sustained_share: 1.003, vendor_attention_efficiency: 1.048,
    permute_factor: 0.9369, link_efficiency: 1.002}
  device b200: {matmul_efficiency: 0.9575, sustained_share: 0.808, fp8_sustained_share: 1.041, fp8_share: 1.006, vendor_attention_efficiency: 0.8876,
    permute_factor: 1.064, link_efficiency: 1.022, launch_s: 1.192, expert_launch_s: 1.474}
  generation ascend: {matmul_efficiency: 1.108, vendor_attention_efficiency: 0.908, link_efficiency: 0.9182, permute_factor: 1.027}
  device ascend-910b: {matmul_efficiency: 1.017, sustained_share: 1.082, vendor_attention_efficiency: 0.9658, permute_factor: 1.027,
    link_efficiency: 0.9628, launch_s: 1.005}
  framework mindspeed: {elementwise_factor: 0.9732, loss_factor: 1.494, tp_exposed: 1.005, dp_exposed: 0.9883, p2p_efficiency: 1.006,
    launch_s: 1.019, pass_s: 0.9616, step_s: 1.013}
  framework nanotron: {elementwise_factor: 1.367, loss_factor: 1.108, flash2_efficiency: 0.9751, p2p_efficiency: 1.015, launch_s: 1.49,
    pass_s: 1.079, step_s: 1.042, fragmentation: 11.11, margin_share: 26.78, communicator_gib: 1.018}
  generation cdna: {matmul_efficiency: 0.9291, fp8_share: 0.927, fp8_cast_factor: 1.146, vendor_attention_efficiency: 0.8148,
    link_efficiency: 0.9776, permute_factor: 1.006}
  device mi325x: {matmul_efficiency: 1.001, sustained_share: 1.046, fp8_sustained_share: 0.9731, fp8_share: 0.9879, vendor_attention_efficiency: 0.9446,
    link_efficiency: 0.996}
  device mi355x: {matmul_efficiency: 0.987, sustained_share: 0.9105, vendor_attention_efficiency: 0.9834, permute_factor: 1.006,
    link_efficiency: 0.9941}
  device h100-94gb-500w: {matmul_efficiency: 1.01, sustained_share: 0.9595, fp8_sustained_share: 0.9886, fp8_share: 0.9949,
    link_efficiency: 0.9279}
  framework torchtitan: {elementwise_factor: 0.9048, loss_factor: 0.9744, flash2_efficiency: 0.851, tp_exposed: 1.191, fsdp_exposed: 1.066,
    pass_s: 1.004, step_s: 1.045, cache_slack: 0.8222, fragmentation: 0.4239, communicator_gib: 0.9771}
  device h200: {matmul_efficiency: 0.9725, sustained_share: 0.977, fp8_sustained_share: 1.007, fp8_share: 0.957, vendor_attention_efficiency: 0.9299,
    link_efficiency: 1.099}
  device a100-pcie-80gb: {matmul_efficiency: 0.9971, sustained_share: 0.9822, vendor_attention_efficiency: 1.043}
  device h20: {matmul_efficiency: 1.095, fp8_share: 1.095, vendor_attention_efficiency: 1.314}
  device h800: {matmul_efficiency: 0.9851, fp8_share: 0.9851, vendor_attention_efficiency: 0.9373}
  generation ada: {matmul_efficiency: 0.8388, fp8_share: 0.9927}
  device l40s: {matmul_efficiency: 0.9723, fp8_share: 0.9988}
