# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, gh200, h100-94gb-500w, h100-sxm, h200,
  h800, mi300x, mi325x, mi355x, t4, v100]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan, transformers, transformers-deepspeed]
factors:
  shared: {matmul_efficiency: 0.944, sustained_share: 0.9499, fp8_sustained_share: 1.074, power_exponent: 0.9543, permute_factor: 1.654,
    fp8_share: 0.9879, block_fp8_share: 1.007, fp4_share: 1.025, grouped_share: 1.124, expert_ramp_rows: 1.043, matmul_ramp_depth: 0.8156,
    idle_tile_weight: 0.9793, vendor_attention_efficiency: 0.9909, flash2_efficiency: 0.9425, flash1_efficiency: 1.114, attention_ramp_tokens: 0.7781,
    attention_backward_factor: 1.064, narrow_head_power: 0.5845, fp8_attention_speedup: 1.074, attention_dropout_factor: 1.126,
    memory_efficiency: 1.089, elementwise_factor: 1.337, compile_share: 1.152, score_bytes: 0.7396, loss_factor: 1.376, fp8_cast_factor: 1.118,
    optimizer_factor: 0.9461, link_efficiency: 0.9849, link_latency_s: 3.094, pcie_share: 0.4207, network_efficiency: 1.06,
    network_latency_s: 1.688, ring_step_s: 1.018, p2p_efficiency: 0.9879, all_to_all_share: 1.05, ethernet_all_to_all_share: 0.9312,
    dispatcher_share: 0.9017, proxy_latency_s: 2.504, proxy_message_s: 1.438, tp_exposed: 1.067, cp_exposed: 1.555, ep_exposed: 0.9581,
    dp_exposed: 1.02, fsdp_exposed: 0.957, launch_s: 1.062, backward_launch_factor: 1.18, collective_launch_factor: 1.188,
    dropout_launches: 0.6888, plain_launch_share: 0.9854, tp_stall_s: 1.038, module_hooks_s: 0.6791, host_sharpness: 1.385,
    synced_host_sharpness: 1.215, scan_factor: 2.05, offload_exposed: 1.366, sharded_update_s: 2.528, graph_share: 1.146,
    expert_launch_s: 0.7472, step_s: 1.412, routing_imbalance: 1.249, bias_imbalance_share: 1.072, straggler_share: 0.773,
    cache_slack: 1.017, time_spread: 1.416, time_lopsidedness: 2.043}
  generation ampere: {matmul_efficiency: 1.167, vendor_attention_efficiency: 0.8971, flash2_efficiency: 1.414, flash1_efficiency: 1.09,
    link_efficiency: 1.094, permute_factor: 1.02}
  device a100-sxm-80gb: {matmul_efficiency: 0.9878, sustained_share: 1.024, vendor_attention_efficiency: 1.009, permute_factor: 1.005,
    link_efficiency: 1.01}
  kernels flash2: {flash2_efficiency: 0.8823, elementwise_factor: 1.36, loss_factor: 1.123, tp_exposed: 1.254}
  framework generic: {elementwise_factor: 1.227, loss_factor: 0.7593, dp_exposed: 1.028, p2p_efficiency: 0.9508, step_s: 1.02,
    margin_share: 1.989}
  generation volta: {matmul_efficiency: 0.9369, link_efficiency: 0.7938}
  device t4: {matmul_efficiency: 0.982, sustained_share: 0.9458, link_efficiency: 0.9083}
  framework deepspeed: {elementwise_factor: 0.737, loss_factor: 1.489, p2p_efficiency: 0.8552, launch_s: 0.5808, step_s: 0.6301,
    margin_share: 1.362}
  generation hopper: {matmul_efficiency: 1.114, fp8_share: 1.035, fp8_cast_factor: 0.9744, vendor_attention_efficiency: 1.147,
    flash2_efficiency: 1.268, flash1_efficiency: 1.022, proxy_message_s: 1.604, proxy_latency_s: 1.165, link_efficiency: 1.16,
    permute_factor: 0.7564, expert_launch_s: 1.378}
  device h100-sxm: {matmul_efficiency: 0.9794, sustained_share: 1.052, fp8_sustained_share: 0.9847, fp8_share: 0.965, vendor_attention_efficiency: 0.8973,
    permute_factor: 0.9919, link_efficiency: 1.035, launch_s: 0.9065}
  framework fsdp: {elementwise_factor: 1.042, loss_factor: 0.9175, flash2_efficiency: 1.032, tp_exposed: 1.173, dp_exposed: 0.851,
    fsdp_exposed: 1.074, p2p_efficiency: 1.011, launch_s: 1.007, step_s: 1.333}
  generation blackwell: {matmul_efficiency: 0.9407, fp8_share: 1.047, fp8_cast_factor: 0.96, vendor_attention_efficiency: 1.084,
    flash2_efficiency: 0.896, proxy_message_s: 0.8967, proxy_latency_s: 1.159, permute_factor: 1.909, expert_launch_s: 0.4914}
  device b300: {matmul_efficiency: 1.012, sustained_share: 0.9972, fp8_sustained_share: 0.9835, fp8_share: 0.9972, vendor_attention_efficiency: 0.9913,
    permute_factor: 0.9927, launch_s: 0.8527}
  kernels vendor: {elementwise_factor: 0.9829, loss_factor: 1.066, tp_exposed: 0.8507}
  framework megatron: {elementwise_factor: 1.043, loss_factor: 0.8814, tp_exposed: 0.9517, dp_exposed: 1.164, fsdp_exposed: 0.9194,
    p2p_efficiency: 1.191, launch_s: 1.032, step_s: 1.184, cache_slack: 1.03, margin_share: 2.011}
  device v100: {matmul_efficiency: 1.008, sustained_share: 1.024, link_efficiency: 0.9936, launch_s: 1.001}
  device gb300: {matmul_efficiency: 1.06, sustained_share: 1.012, fp8_sustained_share: 1.05, fp8_share: 1.018, vendor_attention_efficiency: 1.11,
    permute_factor: 0.9429, link_efficiency: 0.9961, launch_s: 0.9634}
  device gb200: {matmul_efficiency: 0.9689, sustained_share: 1.018, fp8_sustained_share: 0.9895, fp8_share: 0.9762, vendor_attention_efficiency: 1.009,
    permute_factor: 1.162, link_efficiency: 0.9738, launch_s: 1.028}
  device b200: {matmul_efficiency: 0.9529, sustained_share: 0.8672, fp8_sustained_share: 1.065, fp8_share: 1.016, vendor_attention_efficiency: 0.9274,
    permute_factor: 1.08, link_efficiency: 1.031, launch_s: 0.8825}
  generation cdna: {matmul_efficiency: 0.8535, fp8_share: 0.9086, fp8_cast_factor: 1.148, vendor_attention_efficiency: 0.9058,
    flash2_efficiency: 0.5281, link_efficiency: 1.021, permute_factor: 1.085, expert_launch_s: 1.103}
  device mi300x: {matmul_efficiency: 0.9688, sustained_share: 0.889, fp8_sustained_share: 0.9787, fp8_share: 0.9905, link_efficiency: 1.027}
  framework transformers-deepspeed: {elementwise_factor: 1.402, loss_factor: 1.136, flash2_efficiency: 1.027, fsdp_exposed: 1.01,
    launch_s: 1.002, step_s: 1.154}
  framework transformers: {elementwise_factor: 0.8185, loss_factor: 0.964, flash2_efficiency: 0.975, fsdp_exposed: 1.014,
    launch_s: 1.001, margin_share: 1.238}
  device a100-sxm-40gb: {matmul_efficiency: 1.032, sustained_share: 1.056, vendor_attention_efficiency: 0.8877, link_efficiency: 1.031,
    launch_s: 1.237, ring_margin_gib: 5.878}
  device gh200: {matmul_efficiency: 0.9733, sustained_share: 0.9142, vendor_attention_efficiency: 0.9801, link_efficiency: 1.006,
    launch_s: 1.054}
  generation ascend: {matmul_efficiency: 1.143, vendor_attention_efficiency: 0.9738, link_efficiency: 0.958, permute_factor: 1.035}
  device ascend-910b: {matmul_efficiency: 1.022, sustained_share: 1.064, vendor_attention_efficiency: 0.9905, permute_factor: 1.009,
    link_efficiency: 0.9811}
  framework mindspeed: {elementwise_factor: 0.9423, loss_factor: 1.27, tp_exposed: 0.8938, dp_exposed: 0.9934, p2p_efficiency: 1.01,
    launch_s: 1.002, step_s: 1.01}
  device h200: {matmul_efficiency: 0.9552, sustained_share: 1.024, fp8_sustained_share: 1.003, fp8_share: 0.9578, vendor_attention_efficiency: 0.9413,
    link_efficiency: 1.082}
  framework nanotron: {elementwise_factor: 1.078, loss_factor: 0.9372, flash2_efficiency: 1.002, tp_exposed: 1.073, launch_s: 1.688,
    step_s: 1.013, margin_share: 13.09}
  device mi355x: {matmul_efficiency: 0.989, sustained_share: 0.9589, vendor_attention_efficiency: 0.9767, permute_factor: 1.021,
    link_efficiency: 0.9738, launch_s: 1.007}
  device mi325x: {matmul_efficiency: 1.018, sustained_share: 1.07, fp8_sustained_share: 0.9871, fp8_share: 0.9943, vendor_attention_efficiency: 0.9881,
    link_efficiency: 1.009}
  device h100-94gb-500w: {matmul_efficiency: 1.021, sustained_share: 0.9955, fp8_sustained_share: 1.016, fp8_share: 1.007,
    link_efficiency: 0.892}
  framework torchtitan: {elementwise_factor: 1.168, loss_factor: 1.154, flash2_efficiency: 0.8528, tp_exposed: 0.9958, dp_exposed: 1.008,
    fsdp_exposed: 0.9472, step_s: 0.9952}
  device h800: {matmul_efficiency: 0.9949, sustained_share: 1.051, fp8_share: 0.982, vendor_attention_efficiency: 0.9524,
    permute_factor: 0.9402, link_efficiency: 1.064, launch_s: 1.13}
  device a100-pcie-80gb: {matmul_efficiency: 1.006, sustained_share: 1.018, vendor_attention_efficiency: 1.074}
  device h20: {matmul_efficiency: 1.1, fp8_share: 1.1, vendor_attention_efficiency: 1.333}
  generation ada: {matmul_efficiency: 0.8444, fp8_share: 1.004}
  device l40s: {matmul_efficiency: 0.9733}
