# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, gh200, h100-94gb-500w, h100-sxm, h200,
  h800, mi300x, mi325x, mi355x, t4, v100]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan, transformers, transformers-deepspeed]
factors:
  shared: {matmul_efficiency: 0.947, sustained_share: 0.9387, fp8_sustained_share: 1.079, power_exponent: 0.9621, permute_factor: 1.571,
    fp8_share: 0.9863, block_fp8_share: 1.007, fp4_share: 1.014, grouped_share: 1.119, expert_ramp_rows: 1.038, matmul_ramp_depth: 0.8355,
    idle_tile_weight: 0.9448, flash2_efficiency: 0.9443, flash1_efficiency: 1.125, attention_ramp_tokens: 0.7856, attention_backward_factor: 1.057,
    narrow_head_power: 0.5603, fp8_attention_speedup: 1.065, attention_dropout_factor: 1.096, memory_efficiency: 1.067, elementwise_factor: 1.284,
    compile_share: 1.321, score_bytes: 0.7533, unaligned_factor: 1.03, loss_factor: 1.362, fp8_cast_factor: 1.151, optimizer_factor: 0.9069,
    link_efficiency: 0.9985, link_latency_s: 3.318, pcie_share: 0.3919, network_efficiency: 1.07, network_latency_s: 1.173,
    ring_step_s: 0.8953, p2p_efficiency: 0.9875, all_to_all_share: 1.067, ethernet_all_to_all_share: 0.9817, dispatcher_share: 0.8825,
    proxy_latency_s: 2.87, proxy_message_s: 1.351, tp_exposed: 1.073, cp_exposed: 1.583, ep_exposed: 0.9698, ep_cover_share: 0.9511,
    dp_exposed: 1.013, fsdp_exposed: 1.052, launch_s: 1.033, backward_launch_factor: 1.137, collective_launch_factor: 1.182,
    dropout_launches: 0.6696, cast_launches: 0.4607, plain_launch_share: 0.9203, tp_stall_s: 0.9987, module_hooks_s: 1.023,
    host_sharpness: 1.33, synced_host_sharpness: 1.153, scan_factor: 2.115, offload_exposed: 1.454, unit_hooks_s: 0.738, split_hooks_s: 2.029,
    graph_share: 1.115, expert_launch_s: 0.7422, step_s: 1.279, routing_imbalance: 1.229, bias_imbalance_share: 1.063, straggler_share: 0.7928,
    cache_slack: 0.9944, time_spread: 1.407, time_lopsidedness: 1.995}
  generation ampere: {matmul_efficiency: 1.165, vendor_attention_efficiency: 0.9243, flash2_efficiency: 1.385, flash1_efficiency: 1.107,
    link_efficiency: 1.087, permute_factor: 1.021}
  device a100-sxm-80gb: {matmul_efficiency: 0.9911, sustained_share: 1.032, vendor_attention_efficiency: 1.007, permute_factor: 1.005,
    link_efficiency: 0.9848}
  kernels flash2: {flash2_efficiency: 0.8817, elementwise_factor: 1.324, loss_factor: 1.13, tp_exposed: 1.312}
  framework generic: {elementwise_factor: 1.198, loss_factor: 0.742, flash2_efficiency: 1.025, dp_exposed: 1.029, p2p_efficiency: 0.9546,
    step_s: 1.015, margin_share: 1.0}
  generation volta: {matmul_efficiency: 0.9477, link_efficiency: 0.7786}
  device t4: {matmul_efficiency: 0.9846, sustained_share: 0.9537, link_efficiency: 0.9012}
  framework deepspeed: {elementwise_factor: 0.7139, loss_factor: 1.487, p2p_efficiency: 0.8695, launch_s: 0.7499, step_s: 0.6409,
    margin_share: 1.347}
  generation hopper: {matmul_efficiency: 1.109, fp8_share: 1.041, fp8_cast_factor: 0.9826, vendor_attention_efficiency: 1.144,
    flash2_efficiency: 1.295, flash1_efficiency: 1.016, proxy_message_s: 1.329, proxy_latency_s: 1.658, link_efficiency: 1.171,
    permute_factor: 0.7648, expert_launch_s: 1.427}
  device h100-sxm: {matmul_efficiency: 0.9673, sustained_share: 1.067, fp8_sustained_share: 0.9861, fp8_share: 0.9637, vendor_attention_efficiency: 0.8908,
    link_efficiency: 1.01, launch_s: 0.9319}
  framework fsdp: {elementwise_factor: 1.247, loss_factor: 0.8197, flash2_efficiency: 1.051, tp_exposed: 1.131, dp_exposed: 0.841,
    fsdp_exposed: 1.019, p2p_efficiency: 1.008, launch_s: 1.004, step_s: 1.213}
  generation blackwell: {matmul_efficiency: 0.9515, fp8_share: 1.032, fp8_cast_factor: 0.9549, vendor_attention_efficiency: 1.065,
    flash2_efficiency: 0.8949, proxy_message_s: 1.017, proxy_latency_s: 0.8508, link_efficiency: 1.021, permute_factor: 1.862,
    expert_launch_s: 0.4897}
  device b300: {matmul_efficiency: 1.008, sustained_share: 0.9476, fp8_sustained_share: 0.9965, fp8_share: 1.002, vendor_attention_efficiency: 0.9917,
    permute_factor: 1.003, launch_s: 0.8668}
  kernels vendor: {elementwise_factor: 0.9694, loss_factor: 1.053, tp_exposed: 0.8182}
  framework megatron: {elementwise_factor: 1.032, loss_factor: 0.8688, tp_exposed: 0.9111, dp_exposed: 1.16, fsdp_exposed: 0.9106,
    p2p_efficiency: 1.175, launch_s: 1.071, step_s: 1.302, cache_slack: 0.9901, margin_share: 2.034}
  device v100: {matmul_efficiency: 1.007, sustained_share: 1.021, link_efficiency: 0.9929, launch_s: 1.002}
  device gb300: {matmul_efficiency: 1.069, sustained_share: 1.006, fp8_sustained_share: 1.035, fp8_share: 1.011, vendor_attention_efficiency: 1.128,
    permute_factor: 0.9568, link_efficiency: 0.9686, launch_s: 1.008}
  device gb200: {matmul_efficiency: 0.9632, sustained_share: 1.012, fp8_sustained_share: 0.9901, fp8_share: 0.9728, vendor_attention_efficiency: 1.001,
    permute_factor: 1.127, link_efficiency: 0.9892, launch_s: 1.003}
  device b200: {matmul_efficiency: 0.9559, sustained_share: 0.8619, fp8_sustained_share: 1.063, fp8_share: 1.02, vendor_attention_efficiency: 0.9134,
    permute_factor: 1.08, link_efficiency: 1.054, launch_s: 0.8923}
  generation cdna: {matmul_efficiency: 0.8646, fp8_share: 0.9019, fp8_cast_factor: 1.166, vendor_attention_efficiency: 0.9036,
    flash2_efficiency: 0.5313, link_efficiency: 1.021, permute_factor: 1.056, expert_launch_s: 1.061}
  device mi300x: {matmul_efficiency: 0.9702, sustained_share: 0.8919, fp8_sustained_share: 0.9799, fp8_share: 0.991, link_efficiency: 1.021,
    launch_s: 0.9772}
  framework transformers-deepspeed: {elementwise_factor: 0.8612, loss_factor: 0.9647, flash2_efficiency: 1.075, fsdp_exposed: 1.007,
    launch_s: 1.036, step_s: 0.9652}
  framework transformers: {elementwise_factor: 1.196, loss_factor: 1.136, flash2_efficiency: 0.8971, fsdp_exposed: 1.155,
    launch_s: 0.8245, step_s: 1.102, margin_share: 1.187}
  device a100-sxm-40gb: {matmul_efficiency: 1.025, sustained_share: 1.048, vendor_attention_efficiency: 0.9238, link_efficiency: 1.054,
    launch_s: 1.185, ring_margin_gib: 5.895}
  device gh200: {matmul_efficiency: 0.9745, sustained_share: 0.9176, vendor_attention_efficiency: 0.9803, link_efficiency: 1.001,
    launch_s: 1.041}
  generation ascend: {matmul_efficiency: 1.141, vendor_attention_efficiency: 0.981, link_efficiency: 0.9667, permute_factor: 1.023}
  device ascend-910b: {matmul_efficiency: 1.021, sustained_share: 1.065, vendor_attention_efficiency: 0.9931, permute_factor: 1.006,
    link_efficiency: 0.985}
  framework mindspeed: {elementwise_factor: 0.9394, loss_factor: 1.261, tp_exposed: 0.898, dp_exposed: 0.9936, p2p_efficiency: 1.007,
    launch_s: 1.002, step_s: 1.009}
  device h200: {matmul_efficiency: 0.9509, sustained_share: 1.029, fp8_sustained_share: 1.01, fp8_share: 0.9476, vendor_attention_efficiency: 0.9381,
    link_efficiency: 1.127}
  framework nanotron: {elementwise_factor: 1.112, loss_factor: 0.9871, flash2_efficiency: 0.9982, tp_exposed: 1.208, dp_exposed: 1.001,
    p2p_efficiency: 0.9967, launch_s: 1.468, step_s: 1.008, margin_share: 12.36}
  device mi355x: {matmul_efficiency: 0.991, sustained_share: 0.9669, vendor_attention_efficiency: 0.9827, permute_factor: 1.014,
    link_efficiency: 0.9912, launch_s: 1.004}
  device mi325x: {matmul_efficiency: 1.016, sustained_share: 1.068, fp8_sustained_share: 0.9833, fp8_share: 0.9925, vendor_attention_efficiency: 0.9812,
    link_efficiency: 0.9975}
  device h100-94gb-500w: {matmul_efficiency: 1.02, sustained_share: 0.9925, fp8_sustained_share: 1.016, fp8_share: 1.007,
    link_efficiency: 0.9069}
  framework torchtitan: {elementwise_factor: 1.085, loss_factor: 1.271, flash2_efficiency: 0.85, tp_exposed: 0.9595, dp_exposed: 1.014,
    fsdp_exposed: 0.9743, step_s: 1.02}
  device h800: {matmul_efficiency: 0.9939, sustained_share: 1.063, fp8_share: 0.9782, vendor_attention_efficiency: 0.9437,
    permute_factor: 0.9343, link_efficiency: 1.038, launch_s: 1.134}
  device a100-pcie-80gb: {matmul_efficiency: 1.009, sustained_share: 1.028, vendor_attention_efficiency: 1.045}
  device h20: {matmul_efficiency: 1.119, fp8_share: 1.119, vendor_attention_efficiency: 1.358}
  generation ada: {matmul_efficiency: 0.8238, fp8_share: 1.017}
  device l40s: {matmul_efficiency: 0.9695, fp8_share: 1.003}
