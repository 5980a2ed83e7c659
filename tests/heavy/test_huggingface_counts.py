"""Every model type that the reader knows, against the model that transformers builds on the meta device."""

import copy
import math
import random

import pytest

from planner.inputs.huggingface.config import model_values
from planner.inputs.huggingface.text import families
from planner.inputs.huggingface.vision import WRAPPERS
from simulator.layers.counts import count_parameters
from simulator.spec import Model

pytestmark = pytest.mark.heavy

NOT_IN_TRANSFORMERS = {"internlm2"}
BUILT_AS = {"kimi_k2": "deepseek_v3"}  # its config names DeepseekV3ForCausalLM
TEXT_TYPES = sorted(families().keys() - NOT_IN_TRANSFORMERS)
# Each is set only where the class has it, under whichever name.
CHOICES = {
    "hidden_size n_embd d_model": [1024, 1536],
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers": [5, 6, 9],
    "num_attention_heads n_head n_heads num_heads": [8, 16],
    "num_key_value_heads num_kv_heads": [2, 4],
    "head_dim d_kv qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim index_head_dim": [64, 96],
    "intermediate_size n_inner ffn_dim d_ff ffn_hidden_size intermediate_size_mlp": [2816, 4000],
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": [384, 640],
    "moe_shared_expert_intermediate_size kv_lora_rank ssm_state_size": [128, 256],
    "dense_intermediate_size share_expert_dim o_lora_rank": [512, 768],
    "hidden_size_per_layer_input": [0, 64],
    "moe_latent_size": [None, 256],
    "hc_mult o_groups top_k_experts": [2, 4],
    "attention_k_eq_v enable_moe_block": [False, True],
    "vocab_size": [32001, 50000],
    "max_position_embeddings n_positions": [512, 3000],
    "num_experts num_local_experts n_routed_experts index_n_heads": [8, 16],
    "num_experts_per_tok n_shared_experts decoder_sparse_step interleave_moe_layer_step": [1, 2, 3],
    "first_k_dense_replace moe_layer_start_index": [0, 2],
    "moe_layer_end_index": [-1, 3],
    "moe_layer_interval moe_num_shared_experts": [1, 2],
    "mlp_only_layers": [[], [0, 3]],
    "q_lora_rank": [None, 384],
    "sliding_window attention_chunk_size": [256],
    "max_window_layers no_rope_layer_interval conv_kernel linear_conv_kernel_dim": [2, 3],
    "feed_forward_proj": ["relu", "gated-gelu"],
    "tie_word_embeddings attention_bias attention_out_bias mlp_bias qkv_bias use_qkv_bias use_bias enable_bias bias "
    "lm_head_bias use_qk_norm qk_layernorm multi_query parallel_attn use_parallel_residual use_sliding_window "
    "new_decoder_architecture layer_norm_elementwise_affine": [False, True],
}


def build(config):
    import torch
    import transformers

    values = copy.deepcopy(config)
    model_type = values.pop("model_type")
    built = transformers.AutoConfig.for_model(BUILT_AS.get(model_type, model_type), **values)
    with torch.device("meta"):
        if model_type in WRAPPERS:
            return transformers.AutoModelForImageTextToText.from_config(built)
        if model_type == "step3p5":  # no automatic class builds it alone
            return transformers.Step3p7TextModel(built)
        if model_type in ("t5", "mt5"):
            return transformers.AutoModelForSeq2SeqLM.from_config(built)
        if type(built) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(built)
        return transformers.AutoModel.from_config(built)


def counted(config, module):
    total = sum(parameter.numel() for parameter in module.parameters())
    head = module.config.get_text_config().vocab_size * module.config.get_text_config().hidden_size
    if module.get_output_embeddings() is None:  # the text half of a vision-language model has no head of its own
        return total + head * (not config.get("tie_word_embeddings"))
    if config["model_type"] in ("t5", "mt5"):  # transformers 5 ties the head, whatever the checkpoint holds
        return total + head * (not config.get("tie_word_embeddings", config["model_type"] == "t5"))
    return total


def varied(model_type, seed):
    import dataclasses

    import transformers

    kind = transformers.CONFIG_MAPPING[BUILT_AS.get(model_type, model_type)]
    keys = {field.name for field in dataclasses.fields(kind)} | {"tie_word_embeddings"}
    choose = random.Random(f"{model_type} {seed}").choice
    config = {key: choose(values) for names, values in CHOICES.items() for key in names.split() if key in keys}
    config |= {"model_type": model_type, "pad_token_id": 0}
    if "kv_lora_rank" in config:
        config["num_key_value_heads"] = config["num_attention_heads"]
        config.pop("head_dim", None)
    if model_type in ("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v4"):
        config["q_lora_rank"] = 384
    if model_type == "falcon" and config["new_decoder_architecture"]:
        config["parallel_attn"] = True
    layers = config.get("num_hidden_layers", 0)
    if model_type == "gemma4_text":
        config["num_global_key_value_heads"] = choose([None, 1])
        config["layer_types"] = ["sliding_attention", "full_attention"] * 2 + ["full_attention"] * (layers - 4)
        config["num_kv_shared_layers"] = choose([0, layers - 2])
        config["use_double_wide_mlp"] = not config["enable_moe_block"]
    if model_type == "step3p5":
        config["layer_types"] = [choose(["sliding_attention", "full_attention"]) for _ in range(layers)]
        config["num_sliding_attention_heads"] = choose([None, 24])
        config["num_local_experts"] = config["n_routed_experts"]
    if model_type == "minimax_m3_vl_text":
        config["layer_types"] = [choose(["indexed_attention", "full_attention"]) for _ in range(layers)]
        config["moe_layer_freq"] = [choose([0, 1]) for _ in range(layers)]
    if model_type == "nemotron_h":
        config["hybrid_override_pattern"] = choose(["M-M*-", "MEM*EM-"])
        config.pop("num_hidden_layers", None)
        config["use_bias"] = False  # biases on the Mamba projections are only warned of
    return config


def check(config):
    module, model = build(config), Model.parse(model_values(config))
    assert count_parameters(model).parameters == pytest.approx(counted(config, module), rel=1e-4), config
    types = getattr(module.config, "layer_types", None)
    if types and config["model_type"] != "nemotron_h":
        mixers = {"sliding_attention": "window", "chunked_attention": "window", "linear_attention": "linear"}
        mixers |= {"compressed_sparse_attention": "csa", "heavily_compressed_attention": "hca"}
        if model.sparse_attention:
            mixers["indexed_attention"] = "sparse"
        assert [kind.split("+")[0].removeprefix("borrowed_") for kind in model.layer_kinds()] == [
            mixers.get(t, "attention") for t in types
        ]


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_a_config_with_no_keys_takes_the_class_defaults(model_type):
    needed = {
        "deepseek_v2": {"num_experts_per_tok": 6},
        "nemotron": {"num_key_value_heads": 48},
        "ministral": {"head_dim": 128},
    }
    needed["dots1"] = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
    needed["hunyuan_v1_dense"] = {"head_dim": 128}
    check({"model_type": model_type, **needed.get(model_type, {})})


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_varied_configs(model_type):
    for seed in range(6):
        check(varied(model_type, seed))


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_a_config_as_transformers_saves_it(model_type):
    import json

    config = varied(model_type, "saved")
    saved = json.loads(build(config).config.to_json_string())
    expected = counted(saved | {"model_type": model_type}, build(config))
    assert count_parameters(Model.parse(model_values(saved))).parameters == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "built_as"),
    [
        ("deepseek-v4-flash", "deepseek_v4"),
        ("gemma-4-26b-a4b", "gemma4"),
        ("mimo-v2-flash", "mimo_v2_flash"),
        ("minimax-m3", "minimax_m3_vl_text"),
        ("nemotron-3-super", "nemotron_h"),
        ("step-3.7-flash", "step3p5"),
    ],
)
def test_published_configs_of_recent_families(shared, name, built_as):
    import json

    config = json.loads((shared / "samples/hf-config-recent" / f"{name}.json").read_text())
    counts = count_parameters(Model.parse(model_values(config)))
    config = {key: value for key, value in config.items() if key != "quantization_config"} | {"model_type": built_as}
    network = build(config)
    tower = sum(parameter.numel() for key, parameter in network.named_parameters() if "vision" in key)
    assert counts.parameters == counted(config, network) - tower
    assert counts.other_parameters == pytest.approx(tower, rel=2e-4)


VISION = {
    "gemma3": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
    "llama4": {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096},
    "llava": {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14},
    "mistral3": {"model_type": "pixtral", "patch_size": 14},
    "paligemma": {"model_type": "siglip_vision_model", "vision_use_head": False},
    "qwen2_vl": {"depth": 8, "hidden_size": 1024},
}


@pytest.mark.parametrize("model_type", sorted(WRAPPERS))
def test_vision_language_models(model_type):
    text = varied(WRAPPERS[model_type].text_type, 0) | {"hidden_size": 1024}
    vision = VISION.get(model_type, {"out_hidden_size": 1024})
    config = {"model_type": model_type, "text_config": text, "vision_config": vision, "projection_dim": 1024}
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    counts = count_parameters(Model.parse(model_values(config)))
    sizes = {name: parameter.numel() for name, parameter in build(config).named_parameters()}
    language = sum(size for name, size in sizes.items() if "language_model" in name or "lm_head" in name)
    assert counts.parameters == pytest.approx(language, rel=1e-4)
    # Class tokens and the projectors' norms are left out.
    assert counts.other_parameters == pytest.approx(sum(sizes.values()) - language, rel=2e-4)


def activation(name, values):
    import torch.nn.functional as F

    return {
        "silu": F.silu(values),
        "gelu": F.gelu(values),
        "gelu_tanh": F.gelu(values, approximate="tanh"),
        "relu": F.relu(values),
        "squared_relu": F.relu(values) ** 2,
    }[name]


def found(network, *attributes):
    held = (getattr(module, name, None) for module in network.modules() for name in attributes)
    return [value for value in held if value is not None]


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_the_numerics_of_a_class_with_its_defaults(model_type):
    import torch

    config = {"model_type": model_type, "num_experts_per_tok": 2}
    if model_type != "nemotron_h":
        config["num_hidden_layers"] = 6
    if model_type == "dots1":
        config |= {"n_routed_experts": 8, "n_shared_experts": 1}
    if model_type in ("hunyuan_v1_dense", "ministral", "nemotron"):  # their defaults alone do not build
        config |= {"head_dim": 128, "num_key_value_heads": 8}
    model = Model.parse(model_values(config))
    numerics = model.numerics
    network = build(config)

    assert numerics.norm_epsilon in found(network, "variance_epsilon", "eps") or model.norm_weights == "none"
    assert numerics.init_std == getattr(network.config, "initializer_range", numerics.init_std)
    probe = torch.linspace(-3, 3, 25)
    functions = found(network, "act_fn", "act", "activation_fn")
    if functions and numerics.activation:
        expected = activation(numerics.activation, probe)
        assert any(torch.allclose(function(probe), expected, atol=1e-6) for function in functions)

    if rope := getattr(network.config, "rope_parameters", None):
        rope = rope.get("full_attention") or rope.get("main") or rope
        assert numerics.rotary_base == rope["rope_theta"]
        assert model.mla or (numerics.rotary_share or 1) == rope.get("partial_rotary_factor", 1)
        if rope["rope_type"] == "proportional":
            assert "proportional rotary" in numerics.unexpressed
        else:
            assert getattr(numerics.rotary_scaling, "kind", "default") == rope["rope_type"]
        assert getattr(numerics.rotary_scaling, "factor", None) == rope.get("factor")
    if not model.mla:
        scale = numerics.attention_scale or 1 / math.sqrt(model.head_dim)
        assert all(value == pytest.approx(scale) for value in found(network, "scaling"))
    if model.moe:
        assert all(bool(value) == numerics.router_normalized for value in found(network, "norm_topk_prob"))
        assert all(value == (numerics.router_scale or 1) for value in found(network, "routed_scaling_factor"))
        assert bool(found(network, "e_score_correction_bias")) == (model.moe.balancing == "bias")
        assert numerics.router_loss_weight == getattr(network.config, "router_aux_loss_coef", None)
