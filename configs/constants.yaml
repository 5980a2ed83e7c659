# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, gh200, h100-94gb-500w, h100-sxm, h200,
  h800, mi300x, mi325x, mi355x, t4, v100]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan, transformers, transformers-deepspeed]
factors:
  shared: {matmul_efficiency: 0.9433, sustained_share: 0.9478, fp8_sustained_share: 1.069, power_exponent: 0.9606, permute_factor: 1.611,
    fp8_share: 0.9888, block_fp8_share: 0.9954, fp4_share: 1.032, grouped_share: 1.127, expert_ramp_rows: 1.046, matmul_ramp_depth: 0.8298,
    idle_tile_weight: 1.015, vendor_attention_efficiency: 0.9921, flash2_efficiency: 0.9428, flash1_efficiency: 1.115, attention_ramp_tokens: 0.788,
    attention_backward_factor: 1.059, narrow_head_power: 0.5879, fp8_attention_speedup: 1.076, attention_dropout_factor: 1.119,
    memory_efficiency: 1.089, elementwise_factor: 1.319, compile_share: 1.137, score_bytes: 0.7471, loss_factor: 1.396, fp8_cast_factor: 1.203,
    optimizer_factor: 0.9164, link_efficiency: 0.9868, link_latency_s: 3.113, pcie_share: 0.4203, network_efficiency: 1.06,
    network_latency_s: 1.52, ring_step_s: 1.022, p2p_efficiency: 0.9267, all_to_all_share: 1.049, ethernet_all_to_all_share: 0.9302,
    dispatcher_share: 0.9015, proxy_latency_s: 2.196, proxy_message_s: 1.582, tp_exposed: 1.074, cp_exposed: 1.45, ep_exposed: 0.9588,
    dp_exposed: 1.023, fsdp_exposed: 0.9505, launch_s: 1.069, backward_launch_factor: 1.159, collective_launch_factor: 1.207,
    dropout_launches: 0.6985, plain_launch_share: 0.9963, tp_stall_s: 1.043, module_hooks_s: 0.6781, host_sharpness: 1.301,
    synced_host_sharpness: 1.156, scan_factor: 2.01, offload_exposed: 1.36, sharded_update_s: 2.542, graph_share: 1.106, expert_launch_s: 0.7537,
    pass_s: 0.9559, step_s: 1.478, routing_imbalance: 1.254, bias_imbalance_share: 1.071, straggler_share: 0.7638, cache_slack: 1.017,
    time_spread: 1.415, time_lopsidedness: 2.235}
  generation ampere: {matmul_efficiency: 1.168, vendor_attention_efficiency: 0.8969, flash2_efficiency: 1.417, flash1_efficiency: 1.09,
    link_efficiency: 1.095, permute_factor: 1.018}
  device a100-sxm-80gb: {matmul_efficiency: 0.9871, sustained_share: 1.022, vendor_attention_efficiency: 1.01, permute_factor: 1.005,
    link_efficiency: 1.009}
  kernels flash2: {flash2_efficiency: 0.8834, elementwise_factor: 1.347, loss_factor: 1.121, tp_exposed: 1.227}
  framework generic: {elementwise_factor: 1.228, loss_factor: 0.7597, flash2_efficiency: 1.001, dp_exposed: 1.029, p2p_efficiency: 0.9459,
    pass_s: 1.106, step_s: 1.019, margin_share: 1.989}
  generation volta: {matmul_efficiency: 0.9354, link_efficiency: 0.7937}
  device t4: {matmul_efficiency: 0.9815, sustained_share: 0.9443, link_efficiency: 0.9082}
  framework deepspeed: {elementwise_factor: 0.7416, loss_factor: 1.478, p2p_efficiency: 0.8169, launch_s: 0.5816, pass_s: 0.9348,
    step_s: 0.6501, margin_share: 1.362}
  generation hopper: {matmul_efficiency: 1.111, fp8_share: 1.038, fp8_cast_factor: 0.9734, vendor_attention_efficiency: 1.148,
    flash2_efficiency: 1.267, flash1_efficiency: 1.023, proxy_message_s: 1.457, proxy_latency_s: 1.409, link_efficiency: 1.16,
    permute_factor: 0.7601, expert_launch_s: 1.375}
  device h100-sxm: {matmul_efficiency: 0.9783, sustained_share: 1.049, fp8_sustained_share: 0.9866, fp8_share: 0.9662, vendor_attention_efficiency: 0.9,
    permute_factor: 0.9886, link_efficiency: 1.034, launch_s: 0.9088}
  framework fsdp: {elementwise_factor: 1.038, loss_factor: 0.9099, flash2_efficiency: 1.033, tp_exposed: 1.138, dp_exposed: 0.8508,
    fsdp_exposed: 1.074, p2p_efficiency: 1.013, launch_s: 1.017, pass_s: 0.9898, step_s: 1.351}
  generation blackwell: {matmul_efficiency: 0.9406, fp8_share: 1.045, fp8_cast_factor: 0.9917, vendor_attention_efficiency: 1.087,
    flash2_efficiency: 0.8944, proxy_message_s: 1.086, proxy_latency_s: 0.9175, permute_factor: 1.86, expert_launch_s: 0.4858}
  device b300: {matmul_efficiency: 1.013, sustained_share: 1.002, fp8_sustained_share: 0.9838, fp8_share: 0.9977, vendor_attention_efficiency: 0.995,
    permute_factor: 0.9899, link_efficiency: 1.006, launch_s: 0.8769}
  kernels vendor: {elementwise_factor: 0.9794, loss_factor: 1.076, tp_exposed: 0.8747}
  framework megatron: {elementwise_factor: 1.039, loss_factor: 0.9029, tp_exposed: 0.9902, dp_exposed: 1.168, fsdp_exposed: 0.9184,
    p2p_efficiency: 1.173, launch_s: 1.026, pass_s: 0.9042, step_s: 1.144, cache_slack: 1.03, margin_share: 2.011}
  device v100: {matmul_efficiency: 1.008, sustained_share: 1.025, link_efficiency: 0.9936, launch_s: 1.002}
  device gb300: {matmul_efficiency: 1.059, sustained_share: 1.015, fp8_sustained_share: 1.044, fp8_share: 1.018, vendor_attention_efficiency: 1.112,
    permute_factor: 0.9424, link_efficiency: 0.9943, launch_s: 0.9553}
  device gb200: {matmul_efficiency: 0.9676, sustained_share: 1.016, fp8_sustained_share: 0.9848, fp8_share: 0.9745, vendor_attention_efficiency: 1.008,
    permute_factor: 1.156, link_efficiency: 0.9719, launch_s: 1.029}
  device b200: {matmul_efficiency: 0.9534, sustained_share: 0.8674, fp8_sustained_share: 1.067, fp8_share: 1.018, vendor_attention_efficiency: 0.9243,
    permute_factor: 1.083, link_efficiency: 1.029, launch_s: 0.8849}
  generation cdna: {matmul_efficiency: 0.854, fp8_share: 0.9103, fp8_cast_factor: 1.166, vendor_attention_efficiency: 0.9091,
    flash2_efficiency: 0.5288, link_efficiency: 1.019, permute_factor: 1.082, expert_launch_s: 1.127}
  device mi300x: {matmul_efficiency: 0.9685, sustained_share: 0.8885, fp8_sustained_share: 0.9785, fp8_share: 0.9904, link_efficiency: 1.027}
  framework transformers-deepspeed: {elementwise_factor: 1.394, loss_factor: 1.141, flash2_efficiency: 1.024, fsdp_exposed: 1.009,
    launch_s: 1.003, pass_s: 1.003, step_s: 1.165}
  framework transformers: {elementwise_factor: 0.8174, loss_factor: 0.9683, flash2_efficiency: 0.978, fsdp_exposed: 1.01,
    launch_s: 1.002, step_s: 1.001, margin_share: 1.238}
  device a100-sxm-40gb: {matmul_efficiency: 1.032, sustained_share: 1.056, vendor_attention_efficiency: 0.8879, link_efficiency: 1.032,
    launch_s: 1.224, ring_margin_gib: 5.878}
  device gh200: {matmul_efficiency: 0.9739, sustained_share: 0.9162, vendor_attention_efficiency: 0.9808, link_efficiency: 1.007,
    launch_s: 1.043}
  generation ascend: {matmul_efficiency: 1.146, vendor_attention_efficiency: 0.9687, link_efficiency: 0.9596, permute_factor: 1.034}
  device ascend-910b: {matmul_efficiency: 1.022, sustained_share: 1.065, vendor_attention_efficiency: 0.9886, permute_factor: 1.008,
    link_efficiency: 0.9818}
  framework mindspeed: {elementwise_factor: 0.9423, loss_factor: 1.261, tp_exposed: 0.8834, dp_exposed: 0.9933, p2p_efficiency: 1.01,
    launch_s: 1.003, pass_s: 0.9857, step_s: 1.009}
  device h200: {matmul_efficiency: 0.9568, sustained_share: 1.022, fp8_sustained_share: 1.004, fp8_share: 0.9577, vendor_attention_efficiency: 0.94,
    link_efficiency: 1.081}
  framework nanotron: {elementwise_factor: 1.079, loss_factor: 0.9375, flash2_efficiency: 1.001, tp_exposed: 1.071, launch_s: 1.679,
    pass_s: 1.045, step_s: 1.012, margin_share: 13.09}
  device mi355x: {matmul_efficiency: 0.989, sustained_share: 0.9589, vendor_attention_efficiency: 0.9768, permute_factor: 1.02,
    link_efficiency: 0.9739, launch_s: 1.008}
  device mi325x: {matmul_efficiency: 1.018, sustained_share: 1.07, fp8_sustained_share: 0.988, fp8_share: 0.9947, vendor_attention_efficiency: 0.9892,
    link_efficiency: 1.009}
  device h100-94gb-500w: {matmul_efficiency: 1.02, sustained_share: 0.9938, fp8_sustained_share: 1.015, fp8_share: 1.007,
    link_efficiency: 0.893}
  framework torchtitan: {elementwise_factor: 1.159, loss_factor: 1.158, flash2_efficiency: 0.8517, tp_exposed: 1.007, dp_exposed: 1.009,
    fsdp_exposed: 0.9453}
  device h800: {matmul_efficiency: 0.9939, sustained_share: 1.048, fp8_share: 0.9818, vendor_attention_efficiency: 0.9515,
    permute_factor: 0.9445, link_efficiency: 1.061, launch_s: 1.123}
  device a100-pcie-80gb: {matmul_efficiency: 1.006, sustained_share: 1.02, vendor_attention_efficiency: 1.073}
  device h20: {matmul_efficiency: 1.1, fp8_share: 1.1, vendor_attention_efficiency: 1.331}
  generation ada: {matmul_efficiency: 0.8445}
  device l40s: {matmul_efficiency: 0.9733}
