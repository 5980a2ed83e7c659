# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
factors:
  device a100-64gb-leonardo: {matmul_efficiency: 1.008, sustained_share: 1.069}
  device a100-pcie-80gb: {sustained_share: 0.9959, vendor_attention_efficiency: 1.08}
  device a100-sxm-40gb: {launch_s: 1.075, link_efficiency: 1.04, matmul_efficiency: 1.03, sustained_share: 1.057, vendor_attention_efficiency: 0.8657}
  device a100-sxm-80gb: {launch_s: 1.024, link_efficiency: 1.002, matmul_efficiency: 0.9913, permute_factor: 1.002, sustained_share: 1.003,
    vendor_attention_efficiency: 1.022}
  device ascend-910b: {launch_s: 1.006, link_efficiency: 0.9717, matmul_efficiency: 1.019, permute_factor: 1.028, sustained_share: 1.108,
    vendor_attention_efficiency: 0.9767}
  device b200: {expert_launch_s: 0.7354, fp8_share: 1.008, fp8_sustained_share: 1.07, launch_s: 0.8398, link_efficiency: 1.041,
    matmul_efficiency: 0.9542, permute_factor: 1.213, sustained_share: 0.8478, vendor_attention_efficiency: 0.9253}
  device b300: {expert_launch_s: 0.5137, fp8_share: 1.005, fp8_sustained_share: 1.016, launch_s: 0.852, link_efficiency: 0.9852,
    matmul_efficiency: 1.009, permute_factor: 1.055, sustained_share: 0.8594, vendor_attention_efficiency: 1.027}
  device gb200: {expert_launch_s: 1.724, fp8_share: 0.9792, fp8_sustained_share: 0.9818, launch_s: 1.471, link_efficiency: 0.967,
    matmul_efficiency: 0.9685, permute_factor: 1.325, sustained_share: 1.056, vendor_attention_efficiency: 1.01}
  device gb300: {expert_launch_s: 0.9673, fp8_share: 1.017, fp8_sustained_share: 1.042, launch_s: 0.7816, link_efficiency: 1.009,
    matmul_efficiency: 1.061, permute_factor: 0.9902, sustained_share: 1.033, vendor_attention_efficiency: 1.081}
  device gh200: {launch_s: 1.136, link_efficiency: 1.034, matmul_efficiency: 0.9838, sustained_share: 0.8991, vendor_attention_efficiency: 0.9945}
  device h100-64gb-mn5: {matmul_efficiency: 0.9968, sustained_share: 1.013}
  device h100-94gb-500w: {fp8_share: 0.9971, fp8_sustained_share: 0.9934, link_efficiency: 0.8786, matmul_efficiency: 1.027,
    sustained_share: 1.006}
  device h100-sxm: {expert_launch_s: 1.029, fp8_share: 0.9758, fp8_sustained_share: 0.9942, launch_s: 0.8086, link_efficiency: 1.019,
    matmul_efficiency: 0.9602, permute_factor: 0.9058, sustained_share: 1.058, vendor_attention_efficiency: 0.9133}
  device h20: {fp8_share: 1.103, matmul_efficiency: 1.103, vendor_attention_efficiency: 1.322}
  device h200: {fp8_share: 0.9573, fp8_sustained_share: 0.9983, link_efficiency: 1.091, matmul_efficiency: 0.9608, sustained_share: 1.02,
    vendor_attention_efficiency: 0.9322}
  device h800: {expert_launch_s: 0.7641, fp8_share: 0.9799, launch_s: 1.086, link_efficiency: 1.064, matmul_efficiency: 0.9905,
    permute_factor: 0.8842, sustained_share: 1.088, vendor_attention_efficiency: 0.9445}
  device l40s: {matmul_efficiency: 0.9734}
  device mi300x: {fp8_share: 0.9818, fp8_sustained_share: 0.9595, launch_s: 1.007, link_efficiency: 1.028, matmul_efficiency: 0.9625,
    sustained_share: 0.8326}
  device mi325x: {link_efficiency: 1.002, matmul_efficiency: 1.018, sustained_share: 1.101, vendor_attention_efficiency: 0.9795}
  device mi355x: {expert_launch_s: 2.52, launch_s: 1.129, link_efficiency: 0.9847, matmul_efficiency: 0.9948, permute_factor: 1.071,
    sustained_share: 0.9576, vendor_attention_efficiency: 0.9844}
  device t4: {launch_s: 1.003, link_efficiency: 0.9089, matmul_efficiency: 0.99, sustained_share: 0.9389}
  device v100: {launch_s: 1.012, link_efficiency: 0.9866, matmul_efficiency: 1.004, sustained_share: 1.023}
  framework deepspeed: {communicator_gib: 1.019, elementwise_factor: 0.7413, fragmentation: 1.64, launch_s: 0.4736, loss_factor: 0.9069,
    margin_share: 1.089, p2p_efficiency: 0.7016, pass_s: 0.9427, step_s: 0.5859}
  framework fsdp: {dp_exposed: 0.9037, elementwise_factor: 1.253, flash2_efficiency: 1.022, fsdp_exposed: 1.317, launch_s: 0.5553,
    loss_factor: 0.9563, p2p_efficiency: 1.026, pass_s: 0.992, step_s: 1.644, tp_exposed: 1.243}
  framework generic: {communicator_gib: 0.9857, dp_exposed: 1.022, elementwise_factor: 1.39, flash2_efficiency: 1.008, fragmentation: 0.8045,
    launch_s: 1.014, loss_factor: 0.7849, margin_share: 1.15, p2p_efficiency: 0.9324, pass_s: 1.242, step_s: 1.015}
  framework megatron: {cache_slack: 1.108, communicator_gib: 1.116, dp_exposed: 0.9634, elementwise_factor: 1.107, fragmentation: 0.1691,
    fsdp_exposed: 0.8892, launch_s: 1.171, loss_factor: 0.8634, margin_share: 2.43, p2p_efficiency: 1.059, pass_s: 0.6363,
    step_s: 1.139, tp_exposed: 0.9283}
  framework mindspeed: {dp_exposed: 0.9919, elementwise_factor: 0.9363, launch_s: 1.021, loss_factor: 1.351, p2p_efficiency: 1.016,
    pass_s: 0.9722, step_s: 1.01, tp_exposed: 0.9053}
  framework nanotron: {communicator_gib: 1.018, dp_exposed: 1.002, elementwise_factor: 1.465, flash2_efficiency: 0.976, fragmentation: 9.537,
    launch_s: 1.133, loss_factor: 0.9014, margin_share: 21.41, p2p_efficiency: 1.005, pass_s: 1.088, step_s: 1.024}
  framework torchtitan: {cache_slack: 0.8222, communicator_gib: 0.9843, dp_exposed: 1.007, elementwise_factor: 0.9421, flash2_efficiency: 0.8172,
    fragmentation: 0.4035, fsdp_exposed: 0.8823, launch_s: 1.034, loss_factor: 1.155, pass_s: 1.005, step_s: 1.067}
  framework transformers: {elementwise_factor: 0.9819, flash2_efficiency: 0.8257, fsdp_exposed: 1.133, launch_s: 3.302, loss_factor: 1.783,
    pass_s: 1.025, step_s: 1.694}
  framework transformers-deepspeed: {elementwise_factor: 0.71, flash2_efficiency: 1.004, fsdp_exposed: 0.7553, launch_s: 0.9826,
    loss_factor: 0.9333, pass_s: 1.002, step_s: 1.034}
  generation ada: {matmul_efficiency: 0.8449}
  generation ampere: {flash1_efficiency: 1.438, flash2_efficiency: 1.912, link_efficiency: 1.1, matmul_efficiency: 1.194,
    permute_factor: 1.002, vendor_attention_efficiency: 0.8832}
  generation ascend: {link_efficiency: 0.9376, matmul_efficiency: 1.126, permute_factor: 1.028, vendor_attention_efficiency: 0.9364}
  generation blackwell: {expert_launch_s: 0.6301, flash2_efficiency: 0.4821, fp8_cast_factor: 0.8332, fp8_share: 1.053, link_efficiency: 1.002,
    matmul_efficiency: 0.9351, permute_factor: 1.678, vendor_attention_efficiency: 1.109}
  generation cdna: {expert_launch_s: 2.52, flash2_efficiency: 0.3786, fp8_cast_factor: 1.235, fp8_share: 0.8909, link_efficiency: 1.034,
    matmul_efficiency: 0.8494, permute_factor: 1.071, vendor_attention_efficiency: 0.9032}
  generation hopper: {expert_launch_s: 0.7866, flash1_efficiency: 0.7527, flash2_efficiency: 1.014, fp8_cast_factor: 1.062,
    fp8_share: 1.045, link_efficiency: 1.172, matmul_efficiency: 1.103, permute_factor: 0.8009, vendor_attention_efficiency: 1.168}
  generation volta: {link_efficiency: 0.7824, matmul_efficiency: 0.9601}
  kernels flash2: {elementwise_factor: 1.242, launch_s: 1.003, loss_factor: 1.099, tp_exposed: 1.262}
  kernels vendor: {elementwise_factor: 1.037, launch_s: 1.046, loss_factor: 1.092, tp_exposed: 0.8404}
  shared: {all_to_all_share: 1.058, attention_backward_factor: 1.031, attention_dropout_factor: 1.078, attention_ramp_tokens: 0.7773,
    backward_launch_factor: 1.083, bias_imbalance_share: 1.195, block_fp8_share: 1.001, cache_slack: 0.949, communicator_gib: 1.267,
    compile_share: 1.537, context_gib: 0.9699, cp_exposed: 1.289, dispatcher_share: 0.881, dp_exposed: 0.8896, elementwise_factor: 1.288,
    ep_exposed: 0.7728, ethernet_all_to_all_share: 1.022, expert_launch_s: 1.25, expert_ramp_rows: 0.9133, flash1_efficiency: 1.046,
    flash2_efficiency: 0.8616, fp4_share: 1.053, fp8_attention_speedup: 1.044, fp8_cast_factor: 1.142, fp8_share: 0.9791,
    fp8_sustained_share: 1.071, fragmentation: 0.9195, fsdp_exposed: 0.8846, graph_share: 0.846, grouped_share: 1.115, host_sharpness: 1.145,
    host_straggler_share: 0.2823, idle_tile_weight: 1.261, launch_s: 1.213, link_efficiency: 0.9805, link_latency_s: 3.081,
    loss_factor: 1.375, matmul_efficiency: 0.9554, matmul_ramp_depth: 1.083, memory_efficiency: 1.101, module_hooks_s: 2.099,
    narrow_head_power: 0.5839, network_efficiency: 1.056, network_latency_s: 0.7835, optimizer_factor: 1.096, p2p_efficiency: 0.8327,
    pass_s: 0.8066, pcie_share: 0.4234, permute_factor: 1.483, power_exponent: 1.021, proxy_latency_s: 1.557, proxy_message_s: 1.324,
    ring_step_s: 1.005, routing_imbalance: 1.968, score_bytes: 0.7625, step_s: 2.152, straggler_share: 0.7685, sustained_share: 0.9498,
    synced_host_sharpness: 1.357, time_spread: 0.994, tp_exposed: 1.061, unaligned_factor: 1.047, vendor_attention_efficiency: 0.9817}
