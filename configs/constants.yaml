# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
factors:
  shared: {matmul_efficiency: 0.9692, sustained_share: 0.967, fp8_sustained_share: 1.042, power_exponent: 1.133, permute_factor: 0.8178,
    fp8_share: 0.9957, block_fp8_share: 0.9864, grouped_share: 1.057, matmul_ramp_depth: 1.302, idle_tile_weight: 1.133, vendor_attention_efficiency: 0.9577,
    flash2_efficiency: 0.9533, flash1_efficiency: 1.029, attention_ramp_tokens: 0.8557, attention_backward_factor: 1.004,
    narrow_head_power: 0.5873, memory_efficiency: 1.115, elementwise_factor: 1.215, compile_share: 1.1, score_bytes: 0.8018,
    unaligned_factor: 1.038, loss_factor: 1.185, fp8_cast_factor: 1.318, optimizer_factor: 0.8885, link_efficiency: 1.047,
    link_latency_s: 3.008, network_efficiency: 1.057, network_latency_s: 0.8263, p2p_efficiency: 0.9646, all_to_all_share: 1.078,
    dispatcher_share: 0.5841, tp_exposed: 0.9523, cp_exposed: 0.7862, ep_exposed: 0.9943, dp_exposed: 1.294, fsdp_exposed: 1.041,
    launch_s: 1.136, graph_share: 1.04, expert_launch_s: 0.9788, pass_s: 0.8521, step_s: 1.109, routing_imbalance: 1.315,
    ring_stall_share: 3.539, tp_stall_s: 1.241, straggler_share: 1.21, cache_slack: 0.949, fragmentation: 0.9195, context_gib: 0.9699,
    communicator_gib: 1.267, time_spread: 0.994}
  generation ampere: {matmul_efficiency: 1.132, vendor_attention_efficiency: 0.9277, flash2_efficiency: 1.818, flash1_efficiency: 1.402,
    link_efficiency: 1.031}
  device a100-sxm-80gb: {matmul_efficiency: 0.9918, sustained_share: 1.009, link_efficiency: 0.977, launch_s: 1.013}
  kernels flash2: {elementwise_factor: 1.268, loss_factor: 0.9547, tp_exposed: 1.192, launch_s: 0.982}
  framework generic: {elementwise_factor: 1.382, loss_factor: 0.9678, flash2_efficiency: 1.006, p2p_efficiency: 1.018, launch_s: 1.015,
    pass_s: 1.127, step_s: 1.003, fragmentation: 0.8045, margin_share: 1.15, communicator_gib: 0.9857}
  framework deepspeed: {elementwise_factor: 0.6668, loss_factor: 0.8184, p2p_efficiency: 0.7102, launch_s: 0.5894, pass_s: 0.889,
    step_s: 0.6577, fragmentation: 1.64, margin_share: 1.089, communicator_gib: 1.019}
  generation hopper: {matmul_efficiency: 1.056, fp8_share: 1.063, fp8_cast_factor: 1.294, vendor_attention_efficiency: 1.217,
    flash2_efficiency: 0.906, flash1_efficiency: 0.7505, link_efficiency: 1.165, permute_factor: 0.9744, expert_launch_s: 1.096}
  device h100-sxm: {matmul_efficiency: 0.9525, sustained_share: 1.048, fp8_sustained_share: 0.9979, fp8_share: 0.9837, vendor_attention_efficiency: 0.936,
    permute_factor: 0.9744, link_efficiency: 1.068, launch_s: 0.9568, expert_launch_s: 1.096}
  kernels vendor: {elementwise_factor: 0.9586, loss_factor: 1.152, tp_exposed: 0.7987, launch_s: 1.051}
  framework megatron: {elementwise_factor: 0.9883, loss_factor: 0.8736, tp_exposed: 0.7908, dp_exposed: 1.298, fsdp_exposed: 0.9337,
    p2p_efficiency: 1.263, launch_s: 1.199, pass_s: 0.845, step_s: 1.274, cache_slack: 1.108, fragmentation: 0.1691, margin_share: 2.43,
    communicator_gib: 1.116}
  device a100-sxm-40gb: {matmul_efficiency: 1.032, sustained_share: 1.072, vendor_attention_efficiency: 0.919, link_efficiency: 1.037,
    launch_s: 1.322}
  framework fsdp: {elementwise_factor: 1.076, loss_factor: 1.013, flash2_efficiency: 0.9788, dp_exposed: 1.009, fsdp_exposed: 1.047,
    pass_s: 1.012, step_s: 1.202}
  generation blackwell: {matmul_efficiency: 0.942, fp8_share: 1.021, fp8_cast_factor: 0.8017, vendor_attention_efficiency: 1.116,
    flash2_efficiency: 0.432, link_efficiency: 0.9718, permute_factor: 0.8178, expert_launch_s: 0.8931}
  device gb300: {matmul_efficiency: 1.058, sustained_share: 1.013, fp8_sustained_share: 1.035, fp8_share: 1.013, vendor_attention_efficiency: 1.077,
    permute_factor: 0.9061, link_efficiency: 0.983, launch_s: 0.8415, expert_launch_s: 0.856}
  device gb200: {matmul_efficiency: 0.9627, sustained_share: 1.084, fp8_sustained_share: 0.9816, fp8_share: 0.9829, vendor_attention_efficiency: 1.036,
    permute_factor: 0.9057, link_efficiency: 0.9817, launch_s: 0.7863, expert_launch_s: 0.7916}
  device b300: {matmul_efficiency: 1.016, fp8_sustained_share: 1.004, vendor_attention_efficiency: 1.051, permute_factor: 0.9575,
    link_efficiency: 1.003}
  device b200: {matmul_efficiency: 0.9574, sustained_share: 0.799, fp8_sustained_share: 1.051, fp8_share: 1.008, vendor_attention_efficiency: 0.8879,
    permute_factor: 1.041, link_efficiency: 1.02, launch_s: 1.212, expert_launch_s: 1.319}
  generation ascend: {matmul_efficiency: 1.109, vendor_attention_efficiency: 0.9104, link_efficiency: 0.9197, permute_factor: 1.022}
  device ascend-910b: {matmul_efficiency: 1.017, sustained_share: 1.084, vendor_attention_efficiency: 0.9668, permute_factor: 1.022,
    link_efficiency: 0.9635, launch_s: 1.005}
  framework mindspeed: {elementwise_factor: 0.9699, loss_factor: 1.472, tp_exposed: 1.01, dp_exposed: 0.9878, p2p_efficiency: 1.006,
    launch_s: 1.019, pass_s: 0.9653, step_s: 1.011}
  framework nanotron: {elementwise_factor: 1.418, loss_factor: 1.183, flash2_efficiency: 0.9785, p2p_efficiency: 1.021, launch_s: 1.554,
    pass_s: 1.026, step_s: 1.032, fragmentation: 9.537, margin_share: 21.41, communicator_gib: 1.018}
  generation cdna: {matmul_efficiency: 0.9251, fp8_share: 0.9233, fp8_cast_factor: 1.15, vendor_attention_efficiency: 0.8072,
    link_efficiency: 0.9754, permute_factor: 1.005}
  device mi325x: {sustained_share: 1.045, fp8_sustained_share: 0.9717, fp8_share: 0.9873, vendor_attention_efficiency: 0.9418,
    link_efficiency: 0.9955}
  device mi355x: {matmul_efficiency: 0.9868, sustained_share: 0.9091, vendor_attention_efficiency: 0.983, permute_factor: 1.005,
    link_efficiency: 0.994}
  device h100-94gb-500w: {matmul_efficiency: 1.01, sustained_share: 0.9578, fp8_sustained_share: 0.9877, fp8_share: 0.9945,
    link_efficiency: 0.9173}
  framework torchtitan: {elementwise_factor: 0.9021, loss_factor: 0.9702, flash2_efficiency: 0.8471, tp_exposed: 1.192, fsdp_exposed: 1.065,
    pass_s: 1.004, step_s: 1.053, cache_slack: 0.8222, fragmentation: 0.4035, communicator_gib: 0.9843}
  device h200: {matmul_efficiency: 0.9724, sustained_share: 0.9707, fp8_sustained_share: 1.005, fp8_share: 0.9572, vendor_attention_efficiency: 0.9302,
    link_efficiency: 1.093}
  device a100-pcie-80gb: {matmul_efficiency: 0.997, sustained_share: 0.9813, vendor_attention_efficiency: 1.059}
  device h20: {matmul_efficiency: 1.094, fp8_share: 1.094, vendor_attention_efficiency: 1.315}
  device h800: {matmul_efficiency: 0.9853, fp8_share: 0.9853, vendor_attention_efficiency: 0.9376}
  generation ada: {matmul_efficiency: 0.8387, fp8_share: 0.9935}
  device l40s: {matmul_efficiency: 0.9722, fp8_share: 0.999}
