# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
factors:
  shared: {matmul_efficiency: 0.9538, sustained_share: 0.9663, fp8_share: 1.024, block_fp8_share: 1.107, grouped_share: 0.9956,
    matmul_ramp_depth: 1.288, idle_tile_weight: 1.096, vendor_attention_efficiency: 0.97, flash2_efficiency: 0.9614, flash1_share: 1.022,
    attention_ramp_tokens: 0.8415, attention_backward_factor: 1.026, narrow_head_power: 0.647, memory_efficiency: 1.092, elementwise_factor: 1.508,
    compile_share: 0.9509, score_bytes: 0.798, unaligned_factor: 1.027, loss_factor: 1.057, fp8_cast_factor: 1.399, optimizer_factor: 0.95,
    link_efficiency: 1.061, link_latency_s: 2.796, network_efficiency: 1.339, network_latency_s: 0.992, p2p_efficiency: 1.158,
    all_to_all_share: 0.9964, tp_exposed: 1.118, cp_exposed: 0.7818, ep_exposed: 1.058, dp_exposed: 1.178, fsdp_exposed: 0.921,
    launch_s: 1.205, graph_share: 1.122, expert_launch_s: 1.149, pass_s: 0.6873, step_s: 0.947, routing_imbalance: 1.806,
    straggler_share: 0.7355, cache_slack: 1.157, fragmentation: 0.8098, context_gib: 0.8817, communicator_gib: 1.881, time_spread: 1.701}
  generation ampere: {matmul_efficiency: 1.118, vendor_attention_efficiency: 0.9579, flash2_efficiency: 1.841, link_efficiency: 0.9918,
    launch_s: 1.286}
  device a100-sxm-80gb: {matmul_efficiency: 1.01, sustained_share: 1.011}
  framework generic: {elementwise_factor: 1.431, loss_factor: 0.9034, flash2_efficiency: 1.036, dp_exposed: 0.9812, p2p_efficiency: 1.176,
    launch_s: 1.01, pass_s: 0.7931, step_s: 0.9779, fragmentation: 0.5209, communicator_gib: 0.8466}
  framework deepspeed: {elementwise_factor: 0.8438, loss_factor: 0.8784, p2p_efficiency: 0.9076, launch_s: 0.5607, pass_s: 0.9261,
    step_s: 0.676, fragmentation: 1.058, communicator_gib: 1.339}
  generation hopper: {matmul_efficiency: 1.029, fp8_share: 1.059, vendor_attention_efficiency: 1.204, flash2_efficiency: 0.9411,
    link_efficiency: 1.186, launch_s: 0.8646}
  device h100-sxm: {matmul_efficiency: 0.9869, sustained_share: 1.037, fp8_share: 0.963, vendor_attention_efficiency: 0.9322}
  framework megatron: {elementwise_factor: 0.727, loss_factor: 1.08, tp_exposed: 0.7412, dp_exposed: 1.205, fsdp_exposed: 0.9528,
    p2p_efficiency: 1.208, launch_s: 1.354, pass_s: 0.8933, step_s: 1.265, cache_slack: 0.9529, fragmentation: 0.3459, communicator_gib: 0.9626}
  device a100-sxm-40gb: {matmul_efficiency: 1.07, sustained_share: 1.019, vendor_attention_efficiency: 0.9564}
  framework fsdp: {elementwise_factor: 1.013, loss_factor: 1.012, flash2_efficiency: 0.9189, dp_exposed: 1.003, fsdp_exposed: 1.019,
    pass_s: 1.009, step_s: 1.118}
  generation blackwell: {matmul_efficiency: 0.9066, fp8_share: 1.046, vendor_attention_efficiency: 1.071, flash2_efficiency: 0.4363,
    link_efficiency: 0.9463, launch_s: 0.9896}
  device gb300: {matmul_efficiency: 1.1, sustained_share: 1.013, fp8_share: 0.9792, vendor_attention_efficiency: 1.117}
  device gb200: {matmul_efficiency: 0.9785, sustained_share: 0.9952, fp8_share: 0.9563, vendor_attention_efficiency: 1.037}
  device b300: {matmul_efficiency: 1.032, sustained_share: 0.9939, fp8_share: 0.9828, vendor_attention_efficiency: 1.018}
  device b200: {matmul_efficiency: 0.8688, sustained_share: 0.9505, fp8_share: 1.119, vendor_attention_efficiency: 0.8687}
  generation ascend: {matmul_efficiency: 1.151, vendor_attention_efficiency: 0.9356, link_efficiency: 0.9953, launch_s: 1.006}
  device ascend-910b: {matmul_efficiency: 1.052, sustained_share: 1.02, vendor_attention_efficiency: 0.9763}
  framework mindspeed: {elementwise_factor: 0.8799, loss_factor: 1.261, tp_exposed: 0.8446, dp_exposed: 0.9934, p2p_efficiency: 1.004,
    launch_s: 1.011, pass_s: 0.958, step_s: 1.008, fragmentation: 0.9802, communicator_gib: 0.9523}
  framework nanotron: {elementwise_factor: 1.505, loss_factor: 0.9381, flash2_efficiency: 0.98, tp_exposed: 1.381, p2p_efficiency: 1.003,
    launch_s: 1.553, pass_s: 1.084, step_s: 1.012, fragmentation: 3.772, communicator_gib: 2.056}
  generation cdna: {matmul_efficiency: 0.9235, fp8_share: 0.9361, vendor_attention_efficiency: 0.8196, link_efficiency: 0.9579,
    launch_s: 1.003}
  device mi325x: {matmul_efficiency: 1.033, sustained_share: 1.01, fp8_share: 0.9586, vendor_attention_efficiency: 0.9614}
  device mi355x: {matmul_efficiency: 0.941, sustained_share: 0.9697, vendor_attention_efficiency: 0.9683}
  device h100-94gb-500w: {matmul_efficiency: 0.9325, sustained_share: 0.9406, fp8_share: 0.9854}
  framework torchtitan: {elementwise_factor: 1.761, loss_factor: 1.03, flash2_efficiency: 0.8099, tp_exposed: 1.293, fsdp_exposed: 1.015,
    step_s: 0.9928, cache_slack: 1.36, fragmentation: 0.7303, communicator_gib: 0.8797}
  device h200: {matmul_efficiency: 1.007, sustained_share: 1.034, fp8_share: 0.9386, vendor_attention_efficiency: 0.9373}
  device a100-pcie-80gb: {matmul_efficiency: 0.9633, vendor_attention_efficiency: 1.03}
  device h20: {matmul_efficiency: 1.094, fp8_share: 1.174, vendor_attention_efficiency: 1.312}
  device h800: {matmul_efficiency: 0.9958, fp8_share: 0.9925, vendor_attention_efficiency: 0.9323}
  generation ada: {matmul_efficiency: 0.8605, fp8_share: 0.987}
  device l40s: {matmul_efficiency: 0.9474, fp8_share: 0.9917}
