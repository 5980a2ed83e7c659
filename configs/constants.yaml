# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.
measured_devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200, b300, gb200, gb300, h100-94gb-500w, h100-sxm, h200, mi325x,
  mi355x]
measured_frameworks: [deepspeed, fsdp, generic, megatron, mindspeed, nanotron, torchtitan]
factors:
  shared: {matmul_efficiency: 0.9691, sustained_share: 0.9665, fp8_sustained_share: 1.042, power_exponent: 1.131, permute_factor: 0.809,
    fp8_share: 0.9957, block_fp8_share: 0.986, grouped_share: 1.058, matmul_ramp_depth: 1.309, idle_tile_weight: 1.132, vendor_attention_efficiency: 0.9581,
    flash2_efficiency: 0.9532, flash1_efficiency: 1.029, attention_ramp_tokens: 0.8568, attention_backward_factor: 1.004,
    narrow_head_power: 0.5884, memory_efficiency: 1.115, elementwise_factor: 1.219, compile_share: 1.098, score_bytes: 0.801,
    unaligned_factor: 1.039, loss_factor: 1.171, fp8_cast_factor: 1.322, optimizer_factor: 0.8875, link_efficiency: 1.043,
    link_latency_s: 2.996, network_efficiency: 1.057, network_latency_s: 0.832, p2p_efficiency: 0.9663, all_to_all_share: 1.079,
    dispatcher_share: 0.5862, tp_exposed: 0.947, cp_exposed: 0.7891, ep_exposed: 0.9966, dp_exposed: 1.285, fsdp_exposed: 1.035,
    launch_s: 1.144, graph_share: 1.04, expert_launch_s: 0.9809, pass_s: 0.8675, step_s: 1.11, routing_imbalance: 1.303, ring_stall_share: 3.539,
    straggler_share: 1.198, cache_slack: 0.949, fragmentation: 0.9195, context_gib: 0.9699, communicator_gib: 1.267, time_spread: 0.967}
  generation ampere: {matmul_efficiency: 1.133, vendor_attention_efficiency: 0.9269, flash2_efficiency: 1.819, flash1_efficiency: 1.402,
    link_efficiency: 1.032}
  device a100-sxm-80gb: {matmul_efficiency: 0.9918, sustained_share: 1.009, link_efficiency: 0.9775, launch_s: 1.011}
  kernels flash2: {elementwise_factor: 1.275, loss_factor: 0.9444, tp_exposed: 1.194, launch_s: 0.9838}
  framework generic: {elementwise_factor: 1.374, loss_factor: 0.9797, flash2_efficiency: 1.007, dp_exposed: 0.9956, p2p_efficiency: 1.03,
    launch_s: 1.014, pass_s: 1.112, step_s: 1.002, fragmentation: 0.8045, margin_share: 1.15, communicator_gib: 0.9857}
  framework deepspeed: {elementwise_factor: 0.6636, loss_factor: 0.8345, p2p_efficiency: 0.7091, launch_s: 0.5882, pass_s: 0.8823,
    step_s: 0.6502, fragmentation: 1.64, margin_share: 1.089, communicator_gib: 1.019}
  generation hopper: {matmul_efficiency: 1.056, fp8_share: 1.063, fp8_cast_factor: 1.289, vendor_attention_efficiency: 1.217,
    flash2_efficiency: 0.905, flash1_efficiency: 0.7508, link_efficiency: 1.158, permute_factor: 0.9648, expert_launch_s: 1.09}
  device h100-sxm: {matmul_efficiency: 0.9524, sustained_share: 1.048, fp8_sustained_share: 0.9978, fp8_share: 0.9838, vendor_attention_efficiency: 0.9367,
    permute_factor: 0.9648, link_efficiency: 1.054, launch_s: 0.9539, expert_launch_s: 1.09}
  kernels vendor: {elementwise_factor: 0.9559, loss_factor: 1.157, tp_exposed: 0.7928, launch_s: 1.051}
  framework megatron: {elementwise_factor: 0.9867, loss_factor: 0.8786, tp_exposed: 0.7895, dp_exposed: 1.296, fsdp_exposed: 0.931,
    p2p_efficiency: 1.263, launch_s: 1.198, pass_s: 0.83, step_s: 1.273, cache_slack: 1.108, fragmentation: 0.1691, margin_share: 2.43,
    communicator_gib: 1.116}
  device a100-sxm-40gb: {matmul_efficiency: 1.032, sustained_share: 1.072, vendor_attention_efficiency: 0.9183, link_efficiency: 1.037,
    launch_s: 1.314}
  framework fsdp: {elementwise_factor: 1.068, loss_factor: 1.012, flash2_efficiency: 0.9788, dp_exposed: 1.009, fsdp_exposed: 1.044,
    pass_s: 1.013, step_s: 1.203}
  generation blackwell: {matmul_efficiency: 0.9422, fp8_share: 1.021, fp8_cast_factor: 0.8072, vendor_attention_efficiency: 1.116,
    flash2_efficiency: 0.4321, link_efficiency: 0.9738, permute_factor: 0.8167, expert_launch_s: 0.8994}
  device gb300: {matmul_efficiency: 1.058, sustained_share: 1.013, fp8_sustained_share: 1.035, fp8_share: 1.013, vendor_attention_efficiency: 1.077,
    permute_factor: 0.9057, link_efficiency: 0.9832, launch_s: 0.8445, expert_launch_s: 0.8589}
  device gb200: {matmul_efficiency: 0.9627, sustained_share: 1.082, fp8_sustained_share: 0.9814, fp8_share: 0.9828, vendor_attention_efficiency: 1.035,
    permute_factor: 0.9048, link_efficiency: 0.9818, launch_s: 0.7963, expert_launch_s: 0.8033}
  device b300: {matmul_efficiency: 1.016, fp8_sustained_share: 1.003, vendor_attention_efficiency: 1.05, permute_factor: 0.9571,
    link_efficiency: 1.003}
  device b200: {matmul_efficiency: 0.9574, sustained_share: 0.7993, fp8_sustained_share: 1.051, fp8_share: 1.008, vendor_attention_efficiency: 0.888,
    permute_factor: 1.041, link_efficiency: 1.021, launch_s: 1.207, expert_launch_s: 1.304}
  generation ascend: {matmul_efficiency: 1.108, vendor_attention_efficiency: 0.9123, link_efficiency: 0.9165, permute_factor: 1.022}
  device ascend-910b: {matmul_efficiency: 1.017, sustained_share: 1.083, vendor_attention_efficiency: 0.9675, permute_factor: 1.022,
    link_efficiency: 0.962, launch_s: 1.005}
  framework mindspeed: {elementwise_factor: 0.9687, loss_factor: 1.475, tp_exposed: 1.004, dp_exposed: 0.9878, p2p_efficiency: 1.006,
    launch_s: 1.019, pass_s: 0.9641, step_s: 1.011}
  framework nanotron: {elementwise_factor: 1.458, loss_factor: 1.122, flash2_efficiency: 0.972, p2p_efficiency: 1.014, launch_s: 1.57,
    pass_s: 1.086, step_s: 1.046, fragmentation: 9.537, margin_share: 21.41, communicator_gib: 1.018}
  generation cdna: {matmul_efficiency: 0.9252, fp8_share: 0.9233, fp8_cast_factor: 1.149, vendor_attention_efficiency: 0.8072,
    link_efficiency: 0.9779, permute_factor: 1.005}
  device mi325x: {sustained_share: 1.045, fp8_sustained_share: 0.9717, fp8_share: 0.9873, vendor_attention_efficiency: 0.9418,
    link_efficiency: 0.9963}
  device mi355x: {matmul_efficiency: 0.9868, sustained_share: 0.9092, vendor_attention_efficiency: 0.983, permute_factor: 1.005,
    link_efficiency: 0.9941}
  device h100-94gb-500w: {matmul_efficiency: 1.01, sustained_share: 0.9584, fp8_sustained_share: 0.9878, fp8_share: 0.9945,
    link_efficiency: 0.9218}
  framework torchtitan: {elementwise_factor: 0.898, loss_factor: 0.9732, flash2_efficiency: 0.8475, tp_exposed: 1.194, fsdp_exposed: 1.065,
    pass_s: 1.004, step_s: 1.051, cache_slack: 0.8222, fragmentation: 0.4035, communicator_gib: 0.9843}
  device h200: {matmul_efficiency: 0.9725, sustained_share: 0.9708, fp8_sustained_share: 1.005, fp8_share: 0.9573, vendor_attention_efficiency: 0.9299,
    link_efficiency: 1.099}
  device a100-pcie-80gb: {matmul_efficiency: 0.997, sustained_share: 0.9814, vendor_attention_efficiency: 1.06}
  device h20: {matmul_efficiency: 1.094, fp8_share: 1.094, vendor_attention_efficiency: 1.314}
  device h800: {matmul_efficiency: 0.9852, fp8_share: 0.9852, vendor_attention_efficiency: 0.9374}
  generation ada: {matmul_efficiency: 0.8389, fp8_share: 0.9935}
  device l40s: {matmul_efficiency: 0.9723, fp8_share: 0.999}
