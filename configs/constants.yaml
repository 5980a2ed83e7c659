# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, gh200, h100-94gb-500w, h100-sxm, h200,
  h800, mi300x, mi325x, mi355x, t4, v100]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan, transformers, transformers-deepspeed]
factors:
  shared: {matmul_efficiency: 0.945, sustained_share: 0.9397, fp8_sustained_share: 1.072, power_exponent: 0.9603, permute_factor: 1.683,
    fp8_share: 0.9898, block_fp8_share: 1.004, fp4_share: 1.019, grouped_share: 1.125, expert_ramp_rows: 1.035, matmul_ramp_depth: 0.8094,
    idle_tile_weight: 0.9738, vendor_attention_efficiency: 0.9937, flash2_efficiency: 0.9438, flash1_efficiency: 1.121, attention_ramp_tokens: 0.8092,
    attention_backward_factor: 1.047, narrow_head_power: 0.6022, fp8_attention_speedup: 1.078, attention_dropout_factor: 1.108,
    memory_efficiency: 1.077, elementwise_factor: 1.291, compile_share: 1.325, score_bytes: 0.7495, unaligned_factor: 1.043,
    loss_factor: 1.376, fp8_cast_factor: 1.185, optimizer_factor: 0.8945, link_efficiency: 0.9909, link_latency_s: 3.162,
    pcie_share: 0.3742, network_efficiency: 1.064, network_latency_s: 1.247, ring_step_s: 0.9043, p2p_efficiency: 1.015, all_to_all_share: 1.055,
    ethernet_all_to_all_share: 0.9859, dispatcher_share: 0.8906, proxy_latency_s: 2.991, proxy_message_s: 1.357, tp_exposed: 1.08,
    cp_exposed: 1.745, ep_exposed: 0.9663, ep_cover_share: 0.9566, dp_exposed: 1.017, fsdp_exposed: 1.078, launch_s: 1.05,
    backward_launch_factor: 1.152, collective_launch_factor: 1.168, dropout_launches: 0.6962, cast_launches: 0.4626, plain_launch_share: 0.9539,
    tp_stall_s: 0.9971, module_hooks_s: 1.025, host_sharpness: 1.358, synced_host_sharpness: 1.172, scan_factor: 2.051, offload_exposed: 1.454,
    unit_hooks_s: 0.6952, split_hooks_s: 1.999, graph_share: 1.149, expert_launch_s: 0.7425, step_s: 1.221, routing_imbalance: 1.281,
    bias_imbalance_share: 1.065, straggler_share: 0.7739, cache_slack: 1.017, time_spread: 1.431, time_lopsidedness: 1.766}
  generation ampere: {matmul_efficiency: 1.173, vendor_attention_efficiency: 0.903, flash2_efficiency: 1.378, flash1_efficiency: 1.102,
    link_efficiency: 1.116, permute_factor: 1.02}
  device a100-sxm-80gb: {matmul_efficiency: 0.9923, sustained_share: 1.02, vendor_attention_efficiency: 1.009, permute_factor: 1.005,
    link_efficiency: 0.99}
  kernels flash2: {flash2_efficiency: 0.88, elementwise_factor: 1.327, loss_factor: 1.122, tp_exposed: 1.323}
  framework generic: {elementwise_factor: 1.196, loss_factor: 0.751, flash2_efficiency: 1.03, dp_exposed: 1.029, p2p_efficiency: 0.9552,
    step_s: 1.014, margin_share: 1.989}
  generation volta: {matmul_efficiency: 0.9411, link_efficiency: 0.7705}
  device t4: {matmul_efficiency: 0.9825, sustained_share: 0.9473, link_efficiency: 0.8965}
  framework deepspeed: {elementwise_factor: 0.693, loss_factor: 1.471, p2p_efficiency: 0.848, launch_s: 0.7136, step_s: 0.6299,
    margin_share: 1.362}
  generation hopper: {matmul_efficiency: 1.104, fp8_share: 1.041, fp8_cast_factor: 1.022, vendor_attention_efficiency: 1.15,
    flash2_efficiency: 1.303, flash1_efficiency: 1.017, proxy_message_s: 1.456, proxy_latency_s: 1.496, link_efficiency: 1.167,
    permute_factor: 0.7675, expert_launch_s: 1.407}
  device h100-sxm: {matmul_efficiency: 0.9748, sustained_share: 1.06, fp8_sustained_share: 0.9844, fp8_share: 0.9667, vendor_attention_efficiency: 0.9008,
    link_efficiency: 1.035, launch_s: 0.9319}
  framework fsdp: {elementwise_factor: 1.24, loss_factor: 0.8159, flash2_efficiency: 1.055, tp_exposed: 1.177, dp_exposed: 0.8307,
    fsdp_exposed: 1.046, p2p_efficiency: 1.011, launch_s: 0.9836, step_s: 1.223}
  generation blackwell: {matmul_efficiency: 0.9375, fp8_share: 1.046, fp8_cast_factor: 0.937, vendor_attention_efficiency: 1.078,
    flash2_efficiency: 0.889, proxy_message_s: 0.9317, proxy_latency_s: 0.956, link_efficiency: 1.013, permute_factor: 1.906,
    expert_launch_s: 0.4778}
  device b300: {matmul_efficiency: 1.008, sustained_share: 0.9712, fp8_sustained_share: 0.9897, vendor_attention_efficiency: 0.9989,
    permute_factor: 0.9897, link_efficiency: 1.004, launch_s: 0.8618}
  kernels vendor: {elementwise_factor: 0.9734, loss_factor: 1.066, tp_exposed: 0.8163}
  framework megatron: {elementwise_factor: 1.033, loss_factor: 0.8826, tp_exposed: 0.9068, dp_exposed: 1.18, fsdp_exposed: 0.908,
    p2p_efficiency: 1.231, launch_s: 1.05, step_s: 1.345, cache_slack: 1.03, margin_share: 2.011}
  device v100: {matmul_efficiency: 1.008, sustained_share: 1.025, link_efficiency: 0.9934, launch_s: 1.002}
  device gb300: {matmul_efficiency: 1.061, sustained_share: 1.015, fp8_sustained_share: 1.048, fp8_share: 1.018, vendor_attention_efficiency: 1.106,
    permute_factor: 0.938, link_efficiency: 0.9883, launch_s: 1.001}
  device gb200: {matmul_efficiency: 0.9698, sustained_share: 1.019, fp8_sustained_share: 0.9877, fp8_share: 0.9757, vendor_attention_efficiency: 1.007,
    permute_factor: 1.168, link_efficiency: 0.9903, launch_s: 1.018}
  device b200: {matmul_efficiency: 0.9538, sustained_share: 0.8734, fp8_sustained_share: 1.059, fp8_share: 1.014, vendor_attention_efficiency: 0.9238,
    permute_factor: 1.083, link_efficiency: 1.023, launch_s: 0.8909}
  generation cdna: {matmul_efficiency: 0.8568, fp8_share: 0.9056, fp8_cast_factor: 1.164, vendor_attention_efficiency: 0.9026,
    flash2_efficiency: 0.5339, link_efficiency: 1.022, permute_factor: 1.088, expert_launch_s: 1.104}
  device mi300x: {matmul_efficiency: 0.9688, sustained_share: 0.8897, fp8_sustained_share: 0.9787, fp8_share: 0.9905, link_efficiency: 1.027,
    launch_s: 0.9698}
  framework transformers-deepspeed: {elementwise_factor: 0.9117, loss_factor: 0.9812, flash2_efficiency: 1.073, fsdp_exposed: 1.026,
    launch_s: 1.046, step_s: 0.9658}
  framework transformers: {elementwise_factor: 1.193, loss_factor: 1.148, flash2_efficiency: 0.8949, fsdp_exposed: 1.168,
    launch_s: 0.7978, step_s: 1.087, margin_share: 1.238}
  device a100-sxm-40gb: {matmul_efficiency: 1.027, sustained_share: 1.045, vendor_attention_efficiency: 0.8985, link_efficiency: 1.06,
    launch_s: 1.187, ring_margin_gib: 5.878}
  device gh200: {matmul_efficiency: 0.9754, sustained_share: 0.9207, vendor_attention_efficiency: 0.9817, launch_s: 1.048}
  generation ascend: {matmul_efficiency: 1.144, vendor_attention_efficiency: 0.9788, link_efficiency: 0.9549, permute_factor: 1.036}
  device ascend-910b: {matmul_efficiency: 1.022, sustained_share: 1.066, vendor_attention_efficiency: 0.9923, permute_factor: 1.009,
    link_efficiency: 0.9797}
  framework mindspeed: {elementwise_factor: 0.9423, loss_factor: 1.269, tp_exposed: 0.9001, dp_exposed: 0.9935, p2p_efficiency: 1.011,
    launch_s: 1.003, step_s: 1.01}
  device h200: {matmul_efficiency: 0.9574, sustained_share: 1.023, fp8_sustained_share: 1.003, fp8_share: 0.9568, vendor_attention_efficiency: 0.9385,
    link_efficiency: 1.082}
  framework nanotron: {elementwise_factor: 1.109, loss_factor: 0.9529, tp_exposed: 1.211, dp_exposed: 1.002, p2p_efficiency: 0.9964,
    launch_s: 1.652, step_s: 1.004, margin_share: 13.09}
  device mi355x: {matmul_efficiency: 0.9892, sustained_share: 0.9595, vendor_attention_efficiency: 0.9767, permute_factor: 1.021,
    link_efficiency: 0.9796, launch_s: 1.007}
  device mi325x: {matmul_efficiency: 1.018, sustained_share: 1.072, fp8_sustained_share: 0.9859, fp8_share: 0.9937, vendor_attention_efficiency: 0.9867,
    link_efficiency: 1.003}
  device h100-94gb-500w: {matmul_efficiency: 1.02, sustained_share: 0.9891, fp8_sustained_share: 1.019, fp8_share: 1.008,
    link_efficiency: 0.8975}
  framework torchtitan: {elementwise_factor: 1.07, loss_factor: 1.27, flash2_efficiency: 0.844, tp_exposed: 0.9277, dp_exposed: 1.012,
    fsdp_exposed: 0.9472, step_s: 0.9901}
  device h800: {matmul_efficiency: 0.995, sustained_share: 1.054, fp8_share: 0.9813, vendor_attention_efficiency: 0.952, permute_factor: 0.9357,
    link_efficiency: 1.065, launch_s: 1.129}
  device a100-pcie-80gb: {matmul_efficiency: 1.007, sustained_share: 1.02, vendor_attention_efficiency: 1.063}
  device h20: {matmul_efficiency: 1.1, fp8_share: 1.1, vendor_attention_efficiency: 1.331}
  generation ada: {matmul_efficiency: 0.8435, fp8_share: 1.003}
  device l40s: {matmul_efficiency: 0.9731}
