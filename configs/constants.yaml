# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
factors:
  shared: {matmul_efficiency: 0.9732, sustained_share: 0.9664, fp8_sustained_share: 1.048, power_exponent: 1.14, permute_factor: 0.8778,
    fp8_share: 0.9955, block_fp8_share: 0.9843, grouped_share: 1.046, matmul_ramp_depth: 1.38, idle_tile_weight: 1.247, vendor_attention_efficiency: 0.9562,
    flash2_efficiency: 0.9542, flash1_efficiency: 1.028, attention_ramp_tokens: 0.8581, attention_backward_factor: 1.006,
    narrow_head_power: 0.581, memory_efficiency: 1.111, elementwise_factor: 1.369, compile_share: 1.097, score_bytes: 0.7928,
    unaligned_factor: 1.037, loss_factor: 1.123, fp8_cast_factor: 1.355, optimizer_factor: 0.8698, link_efficiency: 1.056,
    link_latency_s: 3.016, network_efficiency: 1.048, network_latency_s: 0.8928, p2p_efficiency: 0.9447, all_to_all_share: 1.092,
    dispatcher_share: 0.6046, tp_exposed: 1.064, cp_exposed: 0.7816, ep_exposed: 0.9926, dp_exposed: 1.141, fsdp_exposed: 1.08,
    launch_s: 0.9712, graph_share: 1.122, expert_launch_s: 0.7114, pass_s: 0.8377, step_s: 1.183, routing_imbalance: 1.337,
    ring_stall_share: 3.57, straggler_share: 1.187, cache_slack: 0.949, fragmentation: 1.122, context_gib: 0.9605, communicator_gib: 1.287}
  generation ampere: {matmul_efficiency: 1.133, vendor_attention_efficiency: 0.9296, flash2_efficiency: 1.819, flash1_efficiency: 1.402,
    link_efficiency: 1.029}
  device a100-sxm-80gb: {matmul_efficiency: 0.9914, sustained_share: 1.012, link_efficiency: 0.9772, launch_s: 1.016}
  framework generic: {elementwise_factor: 1.705, loss_factor: 0.8168, flash2_efficiency: 1.026, dp_exposed: 0.9752, p2p_efficiency: 1.082,
    launch_s: 1.013, pass_s: 0.974, step_s: 0.9941, fragmentation: 1.063, margin_share: 1.267, communicator_gib: 1.007}
  framework deepspeed: {elementwise_factor: 0.6568, loss_factor: 0.8315, p2p_efficiency: 0.657, launch_s: 0.5573, pass_s: 0.9047,
    step_s: 0.6573, fragmentation: 4.418, margin_share: 1.159, communicator_gib: 1.025}
  generation hopper: {matmul_efficiency: 1.056, fp8_share: 1.063, fp8_cast_factor: 1.256, vendor_attention_efficiency: 1.219,
    flash2_efficiency: 0.9114, flash1_efficiency: 0.7485, link_efficiency: 1.161, permute_factor: 0.9779, expert_launch_s: 1.372}
  device h100-sxm: {matmul_efficiency: 0.9516, sustained_share: 1.054, fp8_sustained_share: 0.9966, fp8_share: 0.9833, vendor_attention_efficiency: 0.9351,
    permute_factor: 0.9779, link_efficiency: 1.073, launch_s: 1.153, expert_launch_s: 1.372}
  framework megatron: {elementwise_factor: 0.8806, loss_factor: 1.049, tp_exposed: 0.6418, dp_exposed: 1.175, fsdp_exposed: 0.9243,
    p2p_efficiency: 1.241, launch_s: 1.164, pass_s: 0.9193, step_s: 1.356, cache_slack: 1.108, fragmentation: 0.1136, margin_share: 3.197,
    communicator_gib: 1.098}
  device a100-sxm-40gb: {matmul_efficiency: 1.032, sustained_share: 1.073, vendor_attention_efficiency: 0.919, link_efficiency: 1.036,
    launch_s: 1.609}
  framework fsdp: {elementwise_factor: 1.214, loss_factor: 1.014, flash2_efficiency: 0.9792, dp_exposed: 1.009, fsdp_exposed: 1.049,
    pass_s: 1.012, step_s: 1.207}
  generation blackwell: {matmul_efficiency: 0.9394, fp8_share: 1.023, fp8_cast_factor: 0.8383, vendor_attention_efficiency: 1.118,
    flash2_efficiency: 0.4321, link_efficiency: 0.9631, permute_factor: 0.8728, expert_launch_s: 0.5181}
  device gb300: {matmul_efficiency: 1.057, sustained_share: 0.9908, fp8_sustained_share: 1.042, fp8_share: 1.016, vendor_attention_efficiency: 1.081,
    permute_factor: 0.9186, link_efficiency: 0.9804, launch_s: 0.6726, expert_launch_s: 0.6026}
  device gb200: {matmul_efficiency: 0.9626, sustained_share: 1.076, fp8_sustained_share: 0.9822, fp8_share: 0.9802, vendor_attention_efficiency: 1.031,
    permute_factor: 0.95, link_efficiency: 0.9771, launch_s: 0.5166, expert_launch_s: 0.2893}
  device b300: {matmul_efficiency: 1.016, sustained_share: 1.001, fp8_sustained_share: 1.004, vendor_attention_efficiency: 1.05,
    permute_factor: 0.9511, link_efficiency: 1.004, expert_launch_s: 0.9987}
  device b200: {matmul_efficiency: 0.9583, sustained_share: 0.7997, fp8_sustained_share: 1.053, fp8_share: 1.008, vendor_attention_efficiency: 0.8891,
    permute_factor: 1.052, link_efficiency: 1.023, launch_s: 1.507, expert_launch_s: 2.976}
  generation ascend: {matmul_efficiency: 1.121, vendor_attention_efficiency: 0.8994, link_efficiency: 0.9467, permute_factor: 1.023}
  device ascend-910b: {matmul_efficiency: 1.018, sustained_share: 1.092, vendor_attention_efficiency: 0.9626, permute_factor: 1.023,
    link_efficiency: 0.9759, launch_s: 1.005}
  framework mindspeed: {elementwise_factor: 0.9622, loss_factor: 1.637, tp_exposed: 0.8448, dp_exposed: 0.9905, p2p_efficiency: 1.005,
    launch_s: 1.022, pass_s: 0.9635, step_s: 1.017}
  framework nanotron: {elementwise_factor: 1.514, loss_factor: 0.9697, flash2_efficiency: 0.9916, tp_exposed: 1.555, dp_exposed: 0.9966,
    p2p_efficiency: 1.019, launch_s: 1.447, pass_s: 1.056, step_s: 1.014, fragmentation: 7.765, margin_share: 15.29, communicator_gib: 1.017}
  generation cdna: {matmul_efficiency: 0.9236, fp8_share: 0.9221, fp8_cast_factor: 1.153, vendor_attention_efficiency: 0.8108,
    link_efficiency: 0.9694, permute_factor: 1.005}
  device mi325x: {sustained_share: 1.047, fp8_sustained_share: 0.9712, fp8_share: 0.9871, vendor_attention_efficiency: 0.9433,
    link_efficiency: 0.9945}
  device mi355x: {matmul_efficiency: 0.9867, sustained_share: 0.9084, vendor_attention_efficiency: 0.983, permute_factor: 1.005,
    link_efficiency: 0.994}
  device h100-94gb-500w: {matmul_efficiency: 1.01, sustained_share: 0.9579, fp8_sustained_share: 0.9867, fp8_share: 0.9941,
    link_efficiency: 0.9142}
  framework torchtitan: {elementwise_factor: 1.002, loss_factor: 0.9785, flash2_efficiency: 0.8393, tp_exposed: 1.262, fsdp_exposed: 1.115,
    pass_s: 1.005, step_s: 1.072, cache_slack: 0.8222, fragmentation: 0.3432, communicator_gib: 0.9816}
  device h200: {matmul_efficiency: 0.9715, sustained_share: 0.9738, fp8_sustained_share: 1.001, fp8_share: 0.9561, vendor_attention_efficiency: 0.9309,
    link_efficiency: 1.09}
  device a100-pcie-80gb: {matmul_efficiency: 0.9976, sustained_share: 0.985, vendor_attention_efficiency: 1.06}
  device h20: {matmul_efficiency: 1.096, fp8_share: 1.096, vendor_attention_efficiency: 1.315}
  device h800: {matmul_efficiency: 0.9859, fp8_share: 0.9859, vendor_attention_efficiency: 0.938}
  generation ada: {matmul_efficiency: 0.8359, fp8_share: 0.9926}
  device l40s: {matmul_efficiency: 0.9717, fp8_share: 0.9988}
  device mi300x: {link_efficiency: 0.9978}
