"""Megatron-Bridge as a second opinion on our flags, and as the judge of our overrides."""

import json
import runpy
from pathlib import Path

import pytest

import planner
from planner import catalog

pytestmark = pytest.mark.heavy
ask = runpy.run_path(str(Path(__file__).with_name("tiny_models.py")))["ask"]

# For a preset with no published config at hand, a relative's and what differs from it.
QWEN2 = {"hidden_size": 5120, "num_attention_heads": 40, "num_key_value_heads": 8}
RELATIVES = {
    "llama2-7b": ("llama-2-7b", {}),
    "llama2-13b": ("llama-2-7b", {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 13824}),
    "llama2-70b": ("llama-3.1-70b", {"vocab_size": 32000, "rope_theta": 10000.0, "rope_scaling": None}),
    "llama3-8b": ("llama-3.1-8b", {"rope_scaling": None}),
    "llama3-70b": ("llama-3.1-70b", {"rope_scaling": None}),
    "llama3.1-8b": ("llama-3.1-8b", {}),
    "llama3.1-70b": ("llama-3.1-70b", {}),
    "llama3.1-405b": (
        "llama-3.1-70b",
        {"num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128},
    ),
    "llama3.2-1b": ("llama-3.2-1b", {}),
    "llama3.2-3b": (
        "llama-3.2-1b",
        {"num_hidden_layers": 28, "hidden_size": 3072, "num_attention_heads": 24, "head_dim": 128},
    ),
    "qwen2.5-14b": ("qwen2.5-7b", QWEN2 | {"num_hidden_layers": 48, "intermediate_size": 13824}),
    "qwen2.5-32b": ("qwen2.5-7b", QWEN2 | {"num_hidden_layers": 64, "intermediate_size": 27648}),
    "qwen2.5-72b": (
        "qwen2.5-7b",
        QWEN2 | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64},
    ),
    "qwen3-8b": (
        "qwen3-32b",
        {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32},
    ),
    "qwen3-14b": ("qwen3-32b", {"num_hidden_layers": 40, "intermediate_size": 17408, "num_attention_heads": 40}),
    "gpt-oss-120b": ("gpt-oss-20b", {"num_hidden_layers": 36, "num_local_experts": 128, "layer_types": None}),
    "mistral-7b": (
        "llama-3.1-8b",
        {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "vocab_size": 32000}
        | {"rope_theta": 10000.0, "rope_scaling": None, "sliding_window": 4096},
    ),
}
RELATIVES["llama2-13b"][1].update(num_attention_heads=40, num_key_value_heads=40)
NO_BRIDGE = {"deepseek-v2-lite", "gpt2", "gpt3-175b", "mixtral-8x7b", "mixtral-8x22b", "phi-4"}
NO_CONFIG = {"kimi-k2"}
NO_FLAGS = {"gemma2-9b", "gemma3-27b", "qwen2.5-vl-7b", "t5-v1.1-xxl"}
COMPARED = sorted(set(catalog.names("models")) - NO_BRIDGE - NO_CONFIG - NO_FLAGS)

SHAPE = """num_layers hidden_size ffn_hidden_size num_attention_heads vocab_size gated_linear_unit activation_func
normalization layernorm_epsilon layernorm_zero_centered_gamma add_bias_linear add_qkv_bias qk_layernorm hidden_dropout
attention_dropout share_embeddings_and_output_weights position_embedding_type softmax_type attention_output_gate
glu_linear_offset activation_func_clamp_value window_size"""
ROTARY = "rotary_base rotary_percent rotary_interleaved rope_scaling"
YARN = """yarn_rotary_scaling_factor yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
yarn_correction_range_round_to_int"""
LATENT = """q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type rotary_scaling_factor
original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim"""
EXPERTS = """num_moe_experts moe_router_topk moe_ffn_hidden_size moe_shared_expert_intermediate_size
moe_shared_expert_gate moe_router_score_function moe_router_enable_expert_bias moe_router_topk_scaling_factor
moe_router_num_groups moe_router_group_topk moe_aux_loss_coeff
moe_router_load_balancing_type moe_router_pre_softmax moe_layer_freq"""
LINEAR = "linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim"
MAMBA = "mamba_num_heads mamba_head_dim mamba_state_dim mamba_num_groups hybrid_layer_pattern"


def huggingface(shared, preset):
    sample, changes = RELATIVES.get(preset, (preset, {}))
    return json.loads((shared / "samples" / "hf-config" / f"{sample}.json").read_text()) | changes


def compared_keys(model):
    groups = [SHAPE, LATENT if model.mla else "num_query_groups kv_channels"]
    parts = {EXPERTS: model.moe, LINEAR: model.linear_attention, MAMBA: model.mamba, ROTARY: not model.mamba}
    parts["mtp_num_layers mtp_loss_scaling_factor"] = model.mtp_layers
    scaling = model.numerics.rotary_scaling
    if scaling and not model.mla:
        groups.append(YARN if scaling.kind == "yarn" else "rope_scaling_factor")
    keys = " ".join([*groups, *(group for group, used in parts.items() if used)]).split()
    return [key for key in keys if key != "layernorm_epsilon" or model.numerics.norm_epsilon]


def meaning(config, key):
    """A setting, in one form for all the spellings that build the same model."""
    value = config.get(key)
    if key == "moe_router_pre_softmax" and config["moe_router_score_function"] == "sigmoid":
        return None
    if key == "moe_router_load_balancing_type" and not config["moe_aux_loss_coeff"]:
        return "none"
    if key == "moe_aux_loss_coeff" and config["moe_router_load_balancing_type"] == "none":
        return None
    if key == "kv_channels":
        return value or config["hidden_size"] // config["num_attention_heads"]
    if key in ("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_scaling_factor"):
        return value or 1
    if key == "moe_layer_freq" and value == 1:
        return [1] * config["num_layers"]
    if key == "add_qkv_bias":
        return value or config["add_bias_linear"]
    return value or None


def test_our_flags_give_the_config_that_bridge_derives(shared):
    plans = [planner.load(preset, device="h100", gpus=8, tp=1) for preset in COMPARED]
    ours = ask("ask_megatron", [planner.export(plan).data | {"blackwell": False} for plan in plans])
    theirs = ask("ask_bridge", [{"huggingface": huggingface(shared, preset)} for preset in COMPARED], "megatron-bridge")
    differences = {}
    for preset, plan, flags, bridge in zip(COMPARED, plans, ours, theirs, strict=True):
        if "error" in flags | bridge:
            differences[preset] = (flags | bridge)["error"]
            continue
        flags["share_embeddings_and_output_weights"] = not flags["untie_embeddings_and_output_weights"]
        flags["rope_scaling"] = flags["use_rope_scaling"]
        for key in compared_keys(plan.model):
            if meaning(flags, key) != meaning(bridge, key):
                differences[preset, key] = (flags.get(key), bridge.get(key))
    assert not differences, "\n".join(map(str, differences.items()))


LLAMA = ("llama3-70b", "llama3_70b_pretrain_32gpu_h100_bf16_config")
LLAMA_LORA = ("llama3-70b", "llama3_70b_peft_8gpu_h100_bf16_config")
QWEN = ("qwen3-30b-a3b", "qwen3_30b_a3b_pretrain_8gpu_h100_bf16_config")
DEEPSEEK = ("deepseek-v3", "deepseek_v3_pretrain_1024gpu_h100_bf16_config")
OSS = ("gpt-oss-20b", "gpt_oss_20b_pretrain_16gpu_h100_bf16_config")
GRAPHED = {"device": "gb200", "precision": "fp8", "fp8_recipe": "mxfp8", "moe_dispatcher": "hybridep"}
OVERRIDES = [
    (LLAMA, {"tp": 4, "pp": 4, "layers_per_stage": [19, 21, 21, 19], "precision": "fp8", "fp8_recipe": "delayed"}),
    (LLAMA, {"zero": 3, "recompute_layers": "all", "attention_kernel": "flash3"}),
    (LLAMA, {"tp": 4, "pp": 4, "device": "b200", "precision": "nvfp4"}),
    (LLAMA_LORA, {"tp": 4, "cp": 2, "pp": 2, "lora_rank": 16}),
    (LLAMA_LORA, {"tp": 8, "lora_rank": 16, "lora_targets": "q,v"}),
    (QWEN, {"ep": 8, "overlap_ep": True, "moe_dispatcher": "deepep"}),
    (QWEN, GRAPHED | {"ep": 8, "cuda_graphs": True, "cuda_graph_scope": "step", "fp8_attention": True}),
    (DEEPSEEK, {"pp": 4, "vpp": 2, "ep": 16, "recompute_modules": "mla_up_proj", "optimizer_dtype": "bf16"}),
    (OSS, {"ep": 8, "pp": 2}),
]


def test_a_stock_recipe_becomes_the_plan(shared, tmp_path):
    plans, requests = [], []
    for index, ((preset, recipe), settings) in enumerate(OVERRIDES):
        own_base = {"numerics": {"rotary_base": 123456}}
        plan = planner.load([preset, own_base], **{"device": "h100", "gpus": 64, "global_batch": 256} | settings)
        path = tmp_path / f"{index}.yaml"
        path.write_text(planner.export(plan, "megatron-bridge").text)
        request = {"recipe": recipe, "path": str(path), "world_size": 64, "huggingface": huggingface(shared, preset)}
        requests.append(request | {"major": 9 if plan.cluster.device == "h100-sxm" else 10})
        plans.append(plan)
    answers = ask("ask_bridge", requests, "megatron-bridge")
    for plan, found in zip(plans, answers, strict=True):
        assert "error" not in found, found["error"]
        strategy = plan.strategy
        expected = {
            "tensor_model_parallel_size": strategy.tp,
            "pipeline_model_parallel_size": strategy.pp,
            "context_parallel_size": strategy.cp,
            "expert_model_parallel_size": strategy.ep,
            "init_model_with_meta_device": strategy.zero > 1,
            "rotary_base": 123456,
            "layernorm_epsilon": plan.model.numerics.norm_epsilon,
        }
        assert {key: found["model"][key] for key in expected} == expected
        assert found["train"]["global_batch_size"] == 256


OSS_MXFP8 = ("gpt-oss-20b", "gpt_oss_20b_pretrain_mxfp8_config")
QWEN_MXFP8 = ("qwen3-30b-a3b", "qwen3_30b_a3b_pretrain_8gpu_gb200_fp8mx_config")
QWEN_DENSE = ("qwen3-32b", "qwen3_32b_pretrain_config")
LLAMA_FP8 = ("llama3-8b", "llama3_8b_pretrain_2gpu_h100_fp8cs_config")
FUSED = {"model.bias_activation_fusion": True, "model.apply_rope_fusion": True}
# What stock recipes of larger models set, here laid on one whose model has a config at hand.
TUNED = {
    "model.fine_grained_activation_offloading": True,
    "model.offload_modules": ["fused_group_mlp"],
    "model.use_transformer_engine_op_fuser": True,
    "model.moe_expert_capacity_factor": 1.1,
    "model.moe_pad_expert_input_to_capacity": True,
    "model.microbatch_group_size_per_vp_stage": 6,
    "model.init_model_with_meta_device": True,
    "checkpoint.ckpt_format": "fsdp_dtensor",
}
UNTUNED = {
    "model.fine_grained_activation_offloading": False,
    "model.use_transformer_engine_op_fuser": False,
    "model.moe_expert_capacity_factor": None,
    "model.microbatch_group_size_per_vp_stage": 2,
    "model.init_model_with_meta_device": False,
    "checkpoint.ckpt_format": "torch_dist",
}
# A recipe, the user's changes to it, the plan, and what Bridge must end with.
LEFTOVERS = [
    (QWEN_DENSE, {}, {"tp": 4}, FUSED | {"dataset.create_attention_mask": False}),
    (QWEN_DENSE, {}, {"tp": 4, "dataloader_mask": True}, {"dataset.create_attention_mask": True}),
    (LLAMA, {}, {"tp": 8, "fused_activation": False}, {"model.bias_activation_fusion": False}),
    (DEEPSEEK, {}, {"pp": 4, "ep": 16}, FUSED),
    (OSS_MXFP8, {}, {"ep": 8}, {"model.moe_router_padding_for_quantization": False, "model.apply_rope_fusion": False}),
    (QWEN_MXFP8, {}, {"ep": 8}, FUSED | {"env_vars.CUDA_DEVICE_MAX_CONNECTIONS": "8"}),
    (QWEN, TUNED, {"ep": 8, "pp": 2, "vpp": 2}, UNTUNED),
    (LLAMA_FP8, {}, {"precision": "fp8", "fp8_recipe": "tensorwise"}, {"model.first_last_layers_bf16": True}),
    (LLAMA_FP8, {}, {"precision": "fp8", "fp8_recipe": "delayed"}, {"model.first_last_layers_bf16": False}),
    (LLAMA_FP8, {}, {}, {"model.fp8": None}),
]


def test_what_a_recipe_was_tuned_with_does_not_survive(shared, tmp_path):
    requests = []
    for index, ((preset, recipe), changes, settings, _) in enumerate(LEFTOVERS):
        plan = planner.load(preset, **{"device": "h100", "gpus": 64, "global_batch": 256, "tp": 1} | settings)
        path = tmp_path / f"{index}.yaml"
        path.write_text(planner.export(plan, "megatron-bridge").text)
        request = {"recipe": recipe, "changes": changes, "path": str(path), "world_size": 64, "major": 9}
        requests.append(request | {"huggingface": huggingface(shared, preset)})
    answers = ask("ask_bridge", requests, "megatron-bridge")
    for ((_, recipe), _, _, expected), found in zip(LEFTOVERS, answers, strict=True):
        assert "error" not in found, (recipe, found["error"])
        for name, value in expected.items():
            section, key = name.split(".")
            assert found[section][key] == value, (recipe, name)
