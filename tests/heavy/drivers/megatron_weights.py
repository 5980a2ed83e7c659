"""Copies the weights of a transformers model into one rank's part of Megatron's GPTModel."""

import re

import torch
from megatron.core import parallel_state

ENDS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
# Megatron's modules within a layer that are one of transformers' as it stands.
SAME = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.q_layernorm": "self_attn.q_norm self_attn.q_a_layernorm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    "mlp.router": "mlp.gate mlp.router",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.shared_experts.linear_fc2": "mlp.shared_experts.down_proj mlp.shared_expert.down_proj",
}
SINGLE = {
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
    "self_attention.core_attention.softmax_offset": "self_attn.sinks",
}


def expert_parts(layer, index, matrix, kind):
    if "mlp.experts.down_proj_bias" in layer:  # gpt-oss stores them transposed, with gate and up interleaved
        name = "mlp.experts.gate_up_proj" if matrix == "linear_fc1" else "mlp.experts.down_proj"
        whole = layer[f"{name}_bias"][index] if kind == "bias" else layer[name][index].T
        return [whole[::2], whole[1::2]] if matrix == "linear_fc1" else [whole]
    if matrix == "linear_fc1":
        return list(layer["mlp.experts.gate_up_proj"][index].chunk(2))
    return [layer["mlp.experts.down_proj"][index]]


def layer_parts(layer, name, config):
    """The whole tensors that one of Megatron's holds. Each is cut for TP apart, and the cuts are then joined."""
    module, _, kind = name.rpartition(".")
    if name in SINGLE:
        return [layer[SINGLE[name]]]
    if module in SAME:
        return [next(layer[f"{own}.{kind}"] for own in SAME[module].split() if f"{own}.{kind}" in layer)]
    if module == "self_attention.linear_qkv":  # each KV head follows its queries
        by_group = [layer[f"self_attn.{x}_proj.{kind}"].unflatten(0, (config.num_query_groups, -1)) for x in "qkv"]
        return [torch.cat(by_group, 1).flatten(0, 1)]
    if found := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(\w+)", module):
        on_rank = config.num_moe_experts // config.expert_model_parallel_size
        index = parallel_state.get_expert_model_parallel_rank() * on_rank + int(found[1])
        return expert_parts(layer, index, found[2], kind)
    owners = ["mlp"] if module == "mlp.linear_fc1" else ["mlp.shared_experts", "mlp.shared_expert"]
    names = [f"{owner}.{matrix}_proj.{kind}" for owner in owners for matrix in ("gate", "up")]
    return [layer[own] for own in names if own in layer]


def cut(parts, shape, rank):
    shape = (shape[0] // len(parts), *shape[1:])
    for axis, size in enumerate(shape):
        parts = [part if part.shape[axis] == size else part.narrow(axis, rank * size, size) for part in parts]
    return torch.cat(parts)


@torch.no_grad()
def load(model, state):
    """Every parameter must have a source."""
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in [*model.named_parameters(), *biases]:
        if name in ENDS:
            parts = [state[ENDS[name]]]
        else:
            _, _, index, inner = name.split(".", 3)
            prefix = f"model.layers.{model.decoder.layers[int(index)].layer_number - 1}."
            layer = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            parts = layer_parts(layer, inner, model.config)
        if "local_experts" in name:
            rank = parallel_state.get_expert_tensor_parallel_rank()
        else:
            rank = parallel_state.get_tensor_model_parallel_rank()
        tensor.copy_(cut(parts, tensor.shape, rank))
