# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
factors:
  shared: {matmul_efficiency: 0.9706, sustained_share: 0.9689, fp8_sustained_share: 1.046, power_exponent: 1.146, permute_factor: 0.7353,
    fp8_share: 0.9952, block_fp8_share: 0.9879, grouped_share: 1.056, matmul_ramp_depth: 1.273, idle_tile_weight: 1.117, vendor_attention_efficiency: 0.9527,
    flash2_efficiency: 0.954, flash1_efficiency: 1.027, attention_ramp_tokens: 0.8549, attention_backward_factor: 1.006, narrow_head_power: 0.5805,
    memory_efficiency: 1.115, elementwise_factor: 1.36, compile_share: 1.099, score_bytes: 0.8141, unaligned_factor: 1.037,
    loss_factor: 1.129, fp8_cast_factor: 1.284, optimizer_factor: 0.8648, link_efficiency: 1.066, link_latency_s: 3.025, network_efficiency: 1.056,
    network_latency_s: 0.8642, p2p_efficiency: 0.9581, all_to_all_share: 1.073, dispatcher_share: 0.5719, tp_exposed: 1.094,
    cp_exposed: 0.7717, ep_exposed: 0.9934, dp_exposed: 1.251, fsdp_exposed: 1.09, launch_s: 1.157, graph_share: 1.032, expert_launch_s: 0.9556,
    pass_s: 0.804, step_s: 1.116, routing_imbalance: 1.322, ring_stall_share: 3.559, straggler_share: 1.111, cache_slack: 0.949,
    fragmentation: 0.6774, context_gib: 0.9691, communicator_gib: 1.273, time_spread: 1.018}
  generation ampere: {matmul_efficiency: 1.129, vendor_attention_efficiency: 0.9297, flash2_efficiency: 1.82, flash1_efficiency: 1.402,
    link_efficiency: 1.023}
  device a100-sxm-80gb: {matmul_efficiency: 0.9915, sustained_share: 1.01, link_efficiency: 0.975, launch_s: 1.006}
  framework generic: {elementwise_factor: 1.707, loss_factor: 0.825, flash2_efficiency: 1.026, dp_exposed: 0.9823, p2p_efficiency: 1.064,
    launch_s: 1.007, step_s: 0.9954, fragmentation: 1.205, margin_share: 1.279, communicator_gib: 0.9854}
  framework deepspeed: {elementwise_factor: 0.6671, loss_factor: 0.8368, p2p_efficiency: 0.672, launch_s: 0.6007, pass_s: 0.9091,
    step_s: 0.6341, fragmentation: 1.571, margin_share: 1.162, communicator_gib: 1.018}
  generation hopper: {matmul_efficiency: 1.054, fp8_share: 1.062, fp8_cast_factor: 1.3, vendor_attention_efficiency: 1.222,
    flash2_efficiency: 0.9097, flash1_efficiency: 0.7481, link_efficiency: 1.155, permute_factor: 0.9889, expert_launch_s: 1.078}
  device h100-sxm: {matmul_efficiency: 0.9532, sustained_share: 1.051, fp8_sustained_share: 1.001, fp8_share: 0.9843, vendor_attention_efficiency: 0.9346,
    permute_factor: 0.9889, link_efficiency: 1.079, launch_s: 0.9466, expert_launch_s: 1.078}
  framework megatron: {elementwise_factor: 0.8721, loss_factor: 1.031, tp_exposed: 0.6357, dp_exposed: 1.278, fsdp_exposed: 0.933,
    p2p_efficiency: 1.266, launch_s: 1.278, pass_s: 0.8566, step_s: 1.284, cache_slack: 1.108, fragmentation: 0.1908, margin_share: 4.528,
    communicator_gib: 1.125}
  device a100-sxm-40gb: {matmul_efficiency: 1.032, sustained_share: 1.071, vendor_attention_efficiency: 0.917, link_efficiency: 1.036,
    launch_s: 1.255}
  framework fsdp: {elementwise_factor: 1.218, loss_factor: 1.015, flash2_efficiency: 0.9793, dp_exposed: 1.009, fsdp_exposed: 1.05,
    pass_s: 1.013, step_s: 1.23}
  generation blackwell: {matmul_efficiency: 0.9402, fp8_share: 1.022, fp8_cast_factor: 0.7901, vendor_attention_efficiency: 1.122,
    flash2_efficiency: 0.4321, link_efficiency: 0.9603, permute_factor: 0.7216, expert_launch_s: 0.8858}
  device gb300: {matmul_efficiency: 1.058, sustained_share: 1.013, fp8_sustained_share: 1.035, fp8_share: 1.013, vendor_attention_efficiency: 1.078,
    permute_factor: 0.8492, link_efficiency: 0.9833, launch_s: 0.8953, expert_launch_s: 0.8715}
  device gb200: {matmul_efficiency: 0.9629, sustained_share: 1.086, fp8_sustained_share: 0.9831, fp8_share: 0.9832, vendor_attention_efficiency: 1.037,
    permute_factor: 0.8556, link_efficiency: 0.9807, launch_s: 0.8245, expert_launch_s: 0.7244}
  device b300: {matmul_efficiency: 1.016, sustained_share: 0.998, fp8_sustained_share: 1.003, vendor_attention_efficiency: 1.05,
    permute_factor: 0.9381}
  device b200: {matmul_efficiency: 0.9574, sustained_share: 0.7972, fp8_sustained_share: 1.052, fp8_share: 1.008, vendor_attention_efficiency: 0.8882,
    permute_factor: 1.059, link_efficiency: 1.019, launch_s: 1.171, expert_launch_s: 1.404}
  generation ascend: {matmul_efficiency: 1.122, vendor_attention_efficiency: 0.8929, link_efficiency: 0.9766, permute_factor: 1.025}
  device ascend-910b: {matmul_efficiency: 1.019, sustained_share: 1.091, vendor_attention_efficiency: 0.96, permute_factor: 1.025,
    link_efficiency: 0.9895, launch_s: 1.004}
  framework mindspeed: {elementwise_factor: 0.9564, loss_factor: 1.642, tp_exposed: 0.8917, dp_exposed: 0.9919, p2p_efficiency: 1.006,
    launch_s: 1.014, pass_s: 0.958, step_s: 1.019}
  framework nanotron: {elementwise_factor: 1.49, loss_factor: 0.9693, flash2_efficiency: 0.9918, tp_exposed: 1.558, dp_exposed: 0.9964,
    p2p_efficiency: 1.018, launch_s: 1.476, pass_s: 1.059, step_s: 1.015, fragmentation: 13.0, margin_share: 26.3, communicator_gib: 1.023}
  generation cdna: {matmul_efficiency: 0.9231, fp8_share: 0.9225, fp8_cast_factor: 1.143, vendor_attention_efficiency: 0.8063,
    link_efficiency: 0.9621, permute_factor: 1.006}
  device mi325x: {sustained_share: 1.045, fp8_sustained_share: 0.9714, fp8_share: 0.9872, vendor_attention_efficiency: 0.9418,
    link_efficiency: 0.9923}
  device mi355x: {matmul_efficiency: 0.9866, sustained_share: 0.9074, vendor_attention_efficiency: 0.9826, permute_factor: 1.006,
    link_efficiency: 0.9939}
  device h100-94gb-500w: {matmul_efficiency: 1.009, sustained_share: 0.9568, fp8_sustained_share: 0.986, fp8_share: 0.9938,
    link_efficiency: 0.909}
  framework torchtitan: {elementwise_factor: 1.003, loss_factor: 0.9817, flash2_efficiency: 0.8389, tp_exposed: 1.239, fsdp_exposed: 1.112,
    pass_s: 1.005, step_s: 1.082, cache_slack: 0.8222, fragmentation: 0.3098, communicator_gib: 0.9752}
  device h200: {matmul_efficiency: 0.9719, sustained_share: 0.97, fp8_sustained_share: 1.004, fp8_share: 0.9571, vendor_attention_efficiency: 0.9313,
    link_efficiency: 1.087}
  device a100-pcie-80gb: {matmul_efficiency: 0.9968, sustained_share: 0.9802, vendor_attention_efficiency: 1.062}
  device h20: {matmul_efficiency: 1.094, fp8_share: 1.094, vendor_attention_efficiency: 1.316}
  device h800: {matmul_efficiency: 0.9855, fp8_share: 0.9855, vendor_attention_efficiency: 0.9384}
  generation ada: {matmul_efficiency: 0.8374, fp8_share: 0.9935}
  device l40s: {matmul_efficiency: 0.972, fp8_share: 0.999}
  device mi300x: {link_efficiency: 0.9966}
