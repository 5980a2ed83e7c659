# Plans whose predictions stand in predictions.json. Together they use every feature of the simulator.
# Each is the keyword arguments of `planner.estimate`. After a change of physics, run `make reference` and read the diff.
one GPU: {source: llama3.2-1b, device: h100, gpus: 1, global_batch: 8, zero: 0}
DDP: {source: llama3.2-3b, device: a100, gpus: 16, global_batch: 64, zero: 0, grad_dtype: bf16}
ZeRO-1 without overlap: {source: llama3-8b, device: h100, gpus: 32, global_batch: 64, overlap_dp: false}
ZeRO-2 on DeepSpeed: {source: qwen2.5-7b, framework: deepspeed, device: a100, gpus: 16, global_batch: 64, zero: 2}
FSDP over many nodes: {source: llama3-70b, framework: fsdp, device: h100, gpus: 512, global_batch: 512, zero: 3, recompute_layers: all}
HSDP: {source: llama3-8b, framework: fsdp, device: a100, gpus: 128, global_batch: 128, zero: 3, zero_group: 8}
TP without SP: {source: llama2-13b, device: a100, gpus: 8, global_batch: 16, tp: 4, sequence_parallel: false}
TP with overlap: {source: llama3-70b, device: h100, gpus: 64, global_batch: 128, tp: 8, pp: 4, overlap_tp: true}
TP above the KV heads: {source: qwen2.5-7b, framework: generic, device: h100, gpus: 28, global_batch: 14, tp: 14}
TP over PCIe: {source: llama2-7b, device: l40s, gpus: 8, global_batch: 16, tp: 8}
TP on a mesh: {source: llama3-8b, device: mi300x, gpus: 16, global_batch: 32, tp: 2}
ring CP: {source: llama3.1-8b, device: h100, gpus: 32, global_batch: 8, seq_len: 32768, tp: 2, cp: 16}
ring CP in a pipeline: {source: llama3.1-8b, device: h100, gpus: 32, global_batch: 16, seq_len: 32768, cp: 4, pp: 4}
all-to-all CP: {source: llama3.1-8b, device: b200, gpus: 8, global_batch: 4, seq_len: 65536, cp: 8, cp_mode: a2a}
all-gather CP: {source: llama3.1-8b, framework: torchtitan, device: h100, gpus: 16, global_batch: 4, seq_len: 32768, cp: 4, cp_mode: all_gather}
interleaved 1F1B: {source: gpt3-175b, device: a100, gpus: 512, global_batch: 512, seq_len: 2048, tp: 8, pp: 8, vpp: 3, attention: unfused, recompute_modules: core_attn}
uneven stages: {source: llama3-70b, device: a100, gpus: 32, global_batch: 64, tp: 8, pp: 4, layers_per_stage: [19, 21, 21, 19], recompute_layers: [6, 4, 2, 0]}
tied embeddings in a pipeline: {source: gemma2-9b, device: h100, gpus: 16, global_batch: 64, tp: 2, pp: 2}
GPipe: {source: llama3-8b, framework: torchtitan, device: h100, gpus: 16, global_batch: 32, pp: 4, schedule: gpipe}
ZB-H1: {source: llama2-7b, framework: generic, device: a100, gpus: 8, global_batch: 24, pp: 8, schedule: zb-h1}
ZB-V: {source: llama3-8b, framework: torchtitan, device: h100, gpus: 16, global_batch: 64, pp: 4, vpp: 2, schedule: zbv}
DualPipeV: {source: mixtral-8x7b, framework: torchtitan, device: h100, gpus: 32, global_batch: 128, pp: 4, vpp: 2, ep: 8, schedule: dualpipev}
per-op recompute: {source: llama3-8b, framework: torchtitan, device: h100, gpus: 8, global_batch: 16, seq_len: 8192, recompute_modules: per_op, compile: true}
tensorwise fp8: {source: llama3-70b, device: h100, gpus: 64, global_batch: 128, tp: 4, pp: 8, precision: fp8}
MXFP8 with CUDA graphs: {source: llama3-8b, device: gb200, gpus: 8, global_batch: 128, precision: fp8, fp8_recipe: mxfp8, cuda_graphs: true, micro_batch: 2}
fp16 on V100: {source: gpt2, device: v100, gpus: 16, global_batch: 256, micro_batch: 8, fused_cross_entropy: false}
FlashAttention-1: {source: llama2-7b, framework: fsdp, device: a100-sxm-40gb, gpus: 16, global_batch: 32, seq_len: 2048, zero: 3, attention: flash1}
bound by the host: {source: gpt2, device: b200, gpus: 8, global_batch: 64, seq_len: 128, micro_batch: 1}
chunked loss: {source: gemma3-27b, framework: torchtitan, device: h200, gpus: 16, global_batch: 16, cross_entropy_chunks: 8, recompute_layers: all}
LoRA: {source: qwen3-32b, framework: deepspeed, device: a100, gpus: 8, global_batch: 16, zero: 3, lora_rank: 16, recompute_layers: all}
optimizer offload: {source: qwen3-8b, framework: deepspeed, device: h100, gpus: 4, global_batch: 16, zero: 2, optimizer_offload: true}
activation offload: {source: llama3-8b, device: gh200, gpus: 4, global_batch: 16, seq_len: 8192, activation_offload: true, optimizer_dtype: bf16, zero: 1}
dropless MoE: {source: qwen3-30b-a3b, device: h100, gpus: 32, global_batch: 256, ep: 16, pp: 2}
MoE with ETP: {source: mixtral-8x22b, device: h100, gpus: 128, global_batch: 256, tp: 2, ep: 4, etp: 2, pp: 8, moe_routing: balanced, recompute_modules: moe_act}
MoE under FSDP: {source: qwen3-235b-a22b, device: h100, gpus: 256, global_batch: 512, ep: 8, zero: 3, recompute_modules: [layernorm, moe]}
DeepEP with EP overlap: {source: deepseek-v3, device: h800, gpus: 2048, global_batch: 8192, ep: 64, pp: 16, vpp: 2, moe_dispatcher: deepep, overlap_ep: true, precision: fp8, fp8_recipe: blockwise, recompute_modules: [mla_up_proj, mlp]}
HybridEP in a rack: {source: deepseek-v3, device: gb200, gpus: 256, global_batch: 2048, ep: 64, pp: 4, moe_dispatcher: hybridep, moe_routing: balanced, recompute_modules: shared_experts}
windows and sinks: {source: gpt-oss-120b, device: b200, gpus: 64, global_batch: 256, ep: 8, pp: 4}
Mamba: {source: nemotron-h-56b, device: h100, gpus: 64, global_batch: 64, seq_len: 8192, tp: 4, cp: 2, pp: 2}
gated delta rule: {source: qwen3-next-80b-a3b, device: h200, gpus: 64, global_batch: 256, ep: 16, pp: 4}
vision tower: {source: qwen2.5-vl-7b, device: h100, gpus: 8, global_batch: 64, pp: 2}
encoder and decoder: {source: t5-v1.1-xxl, framework: generic, device: a100, gpus: 16, global_batch: 64, seq_len: 512, tp: 2, pp: 4}
nanotron across nodes: {source: llama3.2-3b, framework: nanotron, device: h100, gpus: 32, global_batch: 128, tp: 4, pp: 4}
Ascend: {source: qwen3-8b, framework: mindspeed, device: 910b, gpus: 16, global_batch: 64, tp: 2, pp: 2, recompute_modules: layernorm}
MindFormers: {source: qwen3-32b, framework: mindformers, device: 910c, gpus: 64, global_batch: 128, tp: 4, pp: 4}
NVFP4 with fp8 attention in one graph: {source: llama3-8b, device: gb300, gpus: 8, global_batch: 16, seq_len: 8192, micro_batch: 2, precision: nvfp4, fp8_attention: true, cuda_graphs: true, cuda_graph_scope: step}
FlashAttention-3 under FSDP: {source: qwen3-8b, framework: transformers, device: h100, gpus: 16, global_batch: 16, seq_len: 16384, zero: 3, recompute_layers: all, attention_kernel: flash3}
packed documents: {source: llama3.1-8b, device: h100, gpus: 32, global_batch: 32, seq_len: 131072, tp: 4, cp: 2, pp: 4, document_tokens: 32768}
Muon and a measured spread of loads: {source: qwen3-30b-a3b, device: b200, gpus: 16, global_batch: 128, ep: 8, optimizer: muon, expert_load_spread: 0.5, moe_dispatcher: hybridep, cuda_graphs: true}
fp8 dispatch over EFA: {source: deepseek-v3, device: h200, gpus: 512, global_batch: 2048, ep: 32, pp: 8, network: efa, moe_dispatcher: deepep, precision: fp8, fp8_recipe: blockwise, fp8_dispatch: true}
pods on RoCE: {source: llama3.1-405b, device: h100, gpus: 4096, global_batch: 1024, tp: 8, pp: 8, vpp: 2, network: roce, pod_gpus: 256, pod_oversubscription: 7}
TP overlap without multicast: {source: llama3-70b, device: a100, gpus: 64, global_batch: 128, tp: 8, pp: 4, overlap_tp: true}
DeepSpeed's ZeRO-1 over TCP: {source: llama3.2-1b, framework: deepspeed, device: l4, gpus: 16, global_batch: 64, zero: 1, network: tcp}
DPO on samples of many lengths: {source: qwen3-8b, framework: transformers-deepspeed, device: a100, gpus: 8, global_batch: 64, micro_batch: 4, zero: 3, objective: dpo, sample_tokens: 700, recompute_layers: all}
experts in a loop, and offloaded weights: {source: qwen3-30b-a3b, framework: transformers, device: h100, gpus: 16, global_batch: 16, zero: 3, expert_kernel: loop, weight_offload: true, optimizer_offload: true, recompute_layers: all}
experts sharded over CP ranks alone: {source: qwen3-30b-a3b, framework: torchtitan, device: b200, gpus: 8, global_batch: 4, seq_len: 32768, cp: 8, zero: 3, recompute_layers: all}
