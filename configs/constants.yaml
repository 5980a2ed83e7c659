# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, gh200, h100-94gb-500w, h100-sxm, h200,
  h800, mi300x, mi325x, mi355x, t4, v100]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan, transformers, transformers-deepspeed]
factors:
  device a100-pcie-80gb: {matmul_efficiency: 1.002, sustained_share: 1.011, vendor_attention_efficiency: 1.099}
  device a100-sxm-40gb: {launch_s: 1.085, link_efficiency: 1.044, matmul_efficiency: 1.028, sustained_share: 1.058, vendor_attention_efficiency: 0.8578,
    ring_margin_gib: 5.864}
  device a100-sxm-80gb: {launch_s: 1.043, link_efficiency: 1.005, matmul_efficiency: 0.9862, permute_factor: 1.008, sustained_share: 1.003,
    vendor_attention_efficiency: 1.013}
  device ascend-910b: {link_efficiency: 0.974, matmul_efficiency: 1.019, permute_factor: 1.008, sustained_share: 1.111, vendor_attention_efficiency: 0.9782}
  device b200: {fp8_share: 1.013, fp8_sustained_share: 1.063, launch_s: 0.8499, link_efficiency: 1.041, matmul_efficiency: 0.9584,
    permute_factor: 1.101, sustained_share: 0.8459, vendor_attention_efficiency: 0.9292}
  device b300: {fp8_share: 1.004, launch_s: 0.9011, link_efficiency: 1.008, matmul_efficiency: 1.008, permute_factor: 0.983,
    sustained_share: 0.9286, vendor_attention_efficiency: 1.02}
  device gb200: {fp8_share: 0.9759, fp8_sustained_share: 0.9882, launch_s: 1.012, link_efficiency: 0.9713, matmul_efficiency: 0.9664,
    permute_factor: 1.153, sustained_share: 1.015, vendor_attention_efficiency: 1.005}
  device gb300: {fp8_share: 1.016, fp8_sustained_share: 1.042, launch_s: 0.937, link_efficiency: 0.9838, matmul_efficiency: 1.061,
    permute_factor: 0.9427, sustained_share: 1.024, vendor_attention_efficiency: 1.092}
  device gh200: {launch_s: 1.039, link_efficiency: 1.016, matmul_efficiency: 0.982, sustained_share: 0.8903, vendor_attention_efficiency: 0.9954}
  device h100-94gb-500w: {fp8_share: 1.007, fp8_sustained_share: 1.016, link_efficiency: 0.8948, matmul_efficiency: 1.03,
    sustained_share: 0.9764}
  device h100-sxm: {fp8_share: 0.9679, fp8_sustained_share: 0.9854, launch_s: 0.8968, link_efficiency: 1.027, matmul_efficiency: 0.9664,
    permute_factor: 0.9858, sustained_share: 1.047, vendor_attention_efficiency: 0.9092}
  device h20: {fp8_share: 1.102, matmul_efficiency: 1.102, vendor_attention_efficiency: 1.325}
  device h200: {fp8_share: 0.9556, fp8_sustained_share: 0.9979, link_efficiency: 1.083, matmul_efficiency: 0.9576, sustained_share: 1.06,
    vendor_attention_efficiency: 0.9339}
  device h800: {fp8_share: 0.9813, launch_s: 1.255, link_efficiency: 1.064, matmul_efficiency: 0.9876, permute_factor: 0.9433,
    sustained_share: 1.058, vendor_attention_efficiency: 0.9469}
  device l40s: {fp8_share: 0.9986, matmul_efficiency: 0.9739}
  device mi300x: {fp8_share: 0.9855, fp8_sustained_share: 0.9677, link_efficiency: 1.028, matmul_efficiency: 0.9663, sustained_share: 0.8374}
  device mi325x: {fp8_share: 0.9978, fp8_sustained_share: 0.995, link_efficiency: 1.002, matmul_efficiency: 1.016, sustained_share: 1.1,
    vendor_attention_efficiency: 0.9753}
  device mi355x: {launch_s: 1.011, link_efficiency: 0.9806, matmul_efficiency: 0.9945, permute_factor: 1.019, sustained_share: 0.9541,
    vendor_attention_efficiency: 0.9818}
  device t4: {launch_s: 1.005, link_efficiency: 0.9063, matmul_efficiency: 0.977, sustained_share: 0.8656}
  device v100: {link_efficiency: 0.9865, matmul_efficiency: 1.009, sustained_share: 1.055}
  framework deepspeed: {elementwise_factor: 0.8011, launch_s: 0.7158, loss_factor: 1.362, p2p_efficiency: 0.5065, pass_s: 0.9688,
    step_s: 0.6976, margin_share: 1.361}
  framework fsdp: {dp_exposed: 0.9386, elementwise_factor: 1.16, flash2_efficiency: 1.007, fsdp_exposed: 1.171, launch_s: 0.9517,
    loss_factor: 0.8799, p2p_efficiency: 1.029, pass_s: 0.9885, step_s: 1.467, tp_exposed: 1.246}
  framework generic: {dp_exposed: 1.026, elementwise_factor: 1.287, flash2_efficiency: 1.027, launch_s: 1.004, loss_factor: 0.7787,
    p2p_efficiency: 0.9085, pass_s: 1.111, step_s: 1.025, margin_share: 1.966}
  framework megatron: {dp_exposed: 1.056, elementwise_factor: 1.047, fsdp_exposed: 0.9218, launch_s: 1.426, loss_factor: 0.8754,
    p2p_efficiency: 1.276, pass_s: 0.9232, step_s: 0.9407, tp_exposed: 0.9708, cache_slack: 1.03, margin_share: 2.028}
  framework mindspeed: {dp_exposed: 0.9904, elementwise_factor: 0.933, launch_s: 1.011, loss_factor: 1.346, p2p_efficiency: 1.021,
    pass_s: 0.9853, step_s: 1.01, tp_exposed: 0.8821}
  framework nanotron: {dp_exposed: 1.001, elementwise_factor: 1.119, launch_s: 1.612, loss_factor: 0.8853, p2p_efficiency: 0.9855,
    pass_s: 1.006, tp_exposed: 1.136, margin_share: 13.04}
  framework torchtitan: {dp_exposed: 1.019, elementwise_factor: 1.171, flash2_efficiency: 0.8281, fsdp_exposed: 0.9262, launch_s: 1.005,
    loss_factor: 1.323, step_s: 1.018, tp_exposed: 0.9216}
  framework transformers: {elementwise_factor: 0.9544, flash2_efficiency: 0.9526, fsdp_exposed: 1.084, launch_s: 1.831, loss_factor: 1.059,
    pass_s: 1.003, step_s: 1.189, margin_share: 1.227}
  framework transformers-deepspeed: {elementwise_factor: 0.8708, flash2_efficiency: 1.061, fsdp_exposed: 0.9127, launch_s: 0.2528,
    loss_factor: 1.02, step_s: 1.017}
  generation ada: {fp8_share: 0.9914, matmul_efficiency: 0.8473}
  generation ampere: {expert_launch_s: 1.001, flash1_efficiency: 1.46, flash2_efficiency: 1.995, link_efficiency: 1.116, matmul_efficiency: 1.19,
    permute_factor: 1.032, vendor_attention_efficiency: 0.8801}
  generation ascend: {link_efficiency: 0.9424, matmul_efficiency: 1.128, permute_factor: 1.034, vendor_attention_efficiency: 0.9406}
  generation blackwell: {expert_launch_s: 0.5192, flash2_efficiency: 0.477, fp8_cast_factor: 1.072, fp8_share: 1.051, link_efficiency: 1.005,
    matmul_efficiency: 0.9439, permute_factor: 1.916, vendor_attention_efficiency: 1.113}
  generation cdna: {expert_launch_s: 1.168, flash2_efficiency: 0.4023, fp8_cast_factor: 1.224, fp8_share: 0.9002, link_efficiency: 1.024,
    matmul_efficiency: 0.8602, permute_factor: 1.076, vendor_attention_efficiency: 0.8865}
  generation hopper: {expert_launch_s: 1.371, flash1_efficiency: 0.755, flash2_efficiency: 1.04, fp8_cast_factor: 0.9509,
    fp8_share: 1.046, link_efficiency: 1.177, matmul_efficiency: 1.115, permute_factor: 0.7484, vendor_attention_efficiency: 1.177}
  generation volta: {link_efficiency: 0.7773, matmul_efficiency: 0.9134}
  kernels flash2: {elementwise_factor: 1.267, flash2_efficiency: 0.8666, launch_s: 0.8222, loss_factor: 1.094, tp_exposed: 1.304}
  kernels vendor: {elementwise_factor: 0.9766, launch_s: 1.112, loss_factor: 1.1, tp_exposed: 0.8564}
  shared: {all_to_all_share: 1.044, attention_backward_factor: 1.044, attention_dropout_factor: 1.091, attention_ramp_tokens: 0.8225,
    backward_launch_factor: 1.038, bias_imbalance_share: 1.111, block_fp8_share: 0.9904, blocking_launch_factor: 0.8576, collective_launch_factor: 1.402,
    compile_share: 1.133, cp_exposed: 1.425, dispatcher_share: 0.8907, dp_exposed: 1.028, dropout_launches: 0.6563, elementwise_factor: 1.238,
    ep_exposed: 0.691, ethernet_all_to_all_share: 1.038, expert_launch_s: 0.8332, expert_ramp_rows: 1.036, flash1_efficiency: 1.057,
    flash2_efficiency: 0.8785, fp4_share: 1.035, fp8_attention_speedup: 1.062, fp8_cast_factor: 1.379, fp8_share: 0.9815,
    fp8_sustained_share: 1.075, fsdp_exposed: 0.9854, graph_share: 0.9726, grouped_share: 1.133, host_sharpness: 1.302, idle_tile_weight: 1.21,
    launch_s: 0.7391, link_efficiency: 0.9904, link_latency_s: 3.314, loss_factor: 1.396, matmul_efficiency: 0.9405, matmul_ramp_depth: 0.9739,
    memory_efficiency: 1.093, module_hooks_s: 0.7267, narrow_head_power: 0.6093, network_efficiency: 1.059, network_latency_s: 1.062,
    offload_exposed: 1.383, optimizer_factor: 0.8864, p2p_efficiency: 0.7537, pass_launch_s: 0.3523, pass_s: 0.9772, pcie_share: 0.4132,
    permute_factor: 1.647, power_exponent: 0.968, proxy_latency_s: 3.062, proxy_message_s: 1.031, ring_step_s: 0.8724, routing_imbalance: 1.309,
    scan_factor: 1.666, score_bytes: 0.7744, sharded_update_s: 2.172, step_s: 1.822, straggler_share: 0.6748, sustained_share: 0.9531,
    synced_host_sharpness: 1.002, tp_exposed: 1.117, tp_stall_s: 0.9855, unaligned_factor: 1.048, vendor_attention_efficiency: 0.9778,
    cache_slack: 1.017, time_spread: 1.4, time_lopsidedness: 1.0}
