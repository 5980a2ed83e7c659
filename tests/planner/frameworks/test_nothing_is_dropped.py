"""Each key of the plan changes the export, or is refused, or the export says who must provide it."""

from typing import get_args

import pytest

from planner.frameworks.export import FORMATS, checked
from planner.frameworks.writing.target import DESCRIPTIVE_KEYS
from simulator.errors import InputError
from simulator.spec import Job, Model, Strategy
from simulator.spec.model import LinearAttention, Mamba, Mla, Moe

# The Trainer's formats are read back instead, in transformers/test_round_trip.py.
TARGETS = [name for name in FORMATS if not name.startswith(("accelerate", "transformers"))]
MOE = {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024}
MLA = {"q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MAMBA = {"heads": 32, "head_dim": 64, "state_dim": 128, "groups": 8, "conv_kernel": 4, "chunk": 128}
LINEAR = {"key_heads": 8, "value_heads": 16, "key_head_dim": 128, "value_head_dim": 128, "conv_kernel": 4}
ROUTING = {"balancing": "aux_loss", "groups": 2, "top_groups": 1, "latent_hidden": 256, "branch_norms": False}
TOWER = {"layers": 2, "hidden": 1024, "ffn_hidden": 4096, "heads": 16}
ROUTED = {"shape": {"moe": MOE}, "ep": 2}

# For each key: other values, and the settings under which the key has an effect.
SETTINGS = {
    "seq_len": ([2048], {}),
    "global_batch": ([128], {}),
    "precision": (["fp16", "fp32", "fp8", "nvfp4"], {"device": "b200"}),
    "fp8_recipe": (["delayed", "blockwise", "mxfp8"], {"precision": "fp8", "device": "b200"}),
    "attention": (get_args(Job.model_fields["attention"].annotation)[1:], {}),
    "grad_dtype": (["bf16"], {}),
    "fused_cross_entropy": ([False], {}),
    "moe_routing": (["balanced"], ROUTED),
    "moe_dispatcher": (["deepep", "hybridep"], ROUTED),
    "cuda_graphs": ([True], {}),
    "compile": ([True], {}),
    "lora_rank": ([8], {}),
    "optimizer_dtype": (["bf16"], {}),
    "optimizer_offload": ([True], {}),
    "activation_offload": ([True], {}),
    "cross_entropy_chunks": ([4], {}),
    "fp8_attention": ([True], {"precision": "fp8"}),
    "document_tokens": ([512], {}),
    "loss_kernel": (["native", "linear", "chunked"], {}),
    "fused_kernels": ([True], {}),
    "cuda_graph_scope": (["step"], {"cuda_graphs": True}),
    "lora_targets": ([["q", "v"]], {"lora_rank": 8}),
    "base_weights": (["nf4"], {"lora_rank": 8}),
    "optimizer": (["adam8bit", "muon"], {}),
    "master_weights": (["remainders", "none"], {}),
    "weight_offload": ([True], {}),
    "expandable_segments": ([False], {"expandable_segments": True}),
    "fp8_param_gather": ([False], {"precision": "fp8"}),
    "dataloader_mask": ([True], {}),
    "meta_device_init": ([False], {"zero": 3}),
    "immediate_grad_update": ([False], {}),
    "fused_activation": ([False], {"fused_activation": True}),
    "fsdp_double_buffer": ([True], {"zero": 3}),
    "lora_dropout": ([0.1], {"lora_rank": 8}),
    "sync_each_batch": ([False], {"zero": 3}),
    "fused_optimizer": ([False], {}),
    "activation_offload_share": ([0.5], {"activation_offload": True}),
    "attention_kernel": (["flash2", "flash3", "flash4", "cudnn"], {}),
    "fp8_dispatch": ([True], ROUTED | {"moe_dispatcher": "deepep"}),
    "expert_kernel": (["loop"], ROUTED),
    "objective": (["dpo", "pairs"], {}),
    "tp": ([2], {}),
    "pp": ([2], {}),
    "dp": ([8], {"gpus": None, "dp": 16}),
    "cp": ([2], {}),
    "ep": ([4], ROUTED),
    "etp": ([2], ROUTED),
    "vpp": ([2], {"pp": 2}),
    "micro_batch": ([2], {}),
    "schedule": (["gpipe", "zb-h1"], {"pp": 2}),
    "sequence_parallel": ([False], {"tp": 2}),
    "cp_mode": (["a2a", "ring"], {"cp": 2, "cp_mode": "all_gather"}),
    "zero": ([0, 1, 2, 3], {}),
    "zero_group": ([4], {}),
    "layers_per_stage": ([[17, 15]], {"pp": 2}),
    "encoder_layers_per_stage": ([[1, 1]], {"shape": {"encoders": [TOWER]}, "pp": 2, "layers_per_stage": [0, 32]}),
    "recompute_layers": ([1, "all"], {}),
    "recompute_modules": (
        [
            [name]
            for name in ("core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "per_op", "shared_experts")
        ],
        {"shape": {"mla": MLA, "moe": MOE | {"dense_layers": 1, "shared_ffn_hidden": 1024}}},
    ),
    "overlap_dp": ([False], {}),
    "overlap_tp": ([True], {"tp": 2}),
    "overlap_ep": ([True], ROUTED),
}
# Values that a target runs alike.
ALIKE = {
    ("deepspeed", "overlap_dp"),  # at zero 1
    *((target, "sync_each_batch") for target in TARGETS if not target.startswith(("transformers", "torchtitan"))),
    ("transformers-deepspeed", "sync_each_batch"),  # only PyTorch's FSDP has the choice
    ("mindformers", "fused_cross_entropy"),  # it has only the plain loss
    ("mindspeed", "loss_kernel"),  # its best is the native one
}
SHAPES = {
    "name": "other",
    "layers": 16,
    "hidden": 2048,
    "ffn_hidden": 8192,
    "heads": 16,
    "kv_heads": 4,
    "head_dim": 64,
    "vocab": 32000,
    "gated_mlp": False,
    "tied_embeddings": True,
    "norm": "layernorm",
    "dropout": True,
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
    "learned_positions": 4096,
    "qk_norm": "head",
    "post_norms": True,
    "attention_sinks": True,
    "attention_gate": True,
    "sliding_window": 512,
    "moe": MOE,
    "mla": MLA,
    "mamba": MAMBA,
    "linear_attention": LINEAR,
    "mtp_layers": 1,
    "layer_pattern": ["attention", "mlp"],
    "measured_layers": [{"name": "mine", "tokens": 1, "forward_s": 1, "backward_s": 1, "saved_bytes": 1}],
    "encoders": [TOWER],
    "frozen": True,
    "parallel_block": True,
    "norm_weights": "none",
    "embedding_norm": True,
    "head_bias": True,
    "head_gate": True,
    "value_head_dim": 64,
    "keys_are_values": True,
    "window_attention": {"kv_heads": 4},
    "sparse_attention": {"index_heads": 4, "index_head_dim": 128, "selected_keys": 2048},
    "compressed_attention": {
        "q_lora_rank": 1024,
        "output_groups": 8,
        "output_rank": 1024,
        "index_heads": 4,
        "index_head_dim": 128,
        "selected_keys": 512,
    },
    "residual_streams": 4,
    "traced": {"model_type": "new", "transformers": "5.27.1", "layers": []},
    "per_layer_input": {"width": 256, "vocab": 32000},
    "numerics": {"rotary_base": 123456},
}
PARTS = {
    "moe": (
        Moe,
        MOE | {"shared_ffn_hidden": 512, "dense_layers": 1, "shared_gate": False, "bias": False} | ROUTING,
        [],
    ),
    "mla": (Mla, MLA | {"index_heads": 0, "index_head_dim": 128}, []),
    "mamba": (Mamba, MAMBA, ["mamba"]),
    "linear_attention": (LinearAttention, LINEAR, ["linear+mlp"]),
}


def outcome(make_plan, target, settings):
    """What is written and what is said about it, or None if it is refused."""
    base = {"zero": (FORMATS[target].framework == "torchtitan" and 3) or 1}
    try:
        written = FORMATS[target].write(checked(make_plan(**base | settings), target, None)[0])
    except InputError as error:
        assert "cannot express this plan: " in str(error) or "known only from a trace" in str(error)
        return None
    return written.text, written.warnings


def another(value):
    return "bias" if value == "aux_loss" else value is False or value * 2 or 4


def test_every_key_is_tried():
    assert {*SETTINGS, *DESCRIPTIVE_KEYS} == {*Job.model_fields, *Strategy.model_fields}
    assert set(SHAPES) == set(Model.model_fields)
    assert all(set(values) == set(record.model_fields) for record, values, _ in PARTS.values())


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_lists_the_words_that_it_writes(target):
    """Or a word that a key gains later would be written as some other one."""
    writer = FORMATS[target]
    worded = {key for key in writer.job_keys if "Literal" in str(Job.model_fields[key].annotation)} - {"lora_targets"}
    assert worded == set(writer.job_values)


@pytest.mark.parametrize("target", TARGETS)
def test_job_and_strategy(make_plan, target):
    assert outcome(make_plan, target, {})
    for key, (values, settings) in SETTINGS.items():
        tried = [settings | {key: value} for value in values] + [settings] * (key != "zero")
        accepted = [result for own in tried if (result := outcome(make_plan, target, own))]
        if (target, key) not in ALIKE:
            assert len(set(accepted)) == len(accepted), key


@pytest.mark.parametrize("target", TARGETS)
def test_model(make_plan, target):
    patterns = {name: pattern for name, (_, _, pattern) in PARTS.items()} | {"measured_layers": ["mine"]}
    pairs = [({}, {"layer_pattern": patterns.get(key), key: value}) for key, value in SHAPES.items()]
    for name, (_, values, pattern) in PARTS.items():
        for key, value in values.items():
            base = values | {"index_heads": 4} if key == "index_head_dim" else values
            before = {name: base, "layer_pattern": pattern}
            pairs.append((before, before | {name: base | {key: another(value)}}))
    for before, after in pairs:
        adapters = {"lora_rank": 8} if "frozen" in after else {}  # something must be trained
        old, new = (outcome(make_plan, target, {"shape": shape, **adapters}) for shape in (before, after))
        if new and FORMATS[target].model_keys is None:
            assert any(warning.startswith("the model comes from") for warning in new[1])
        elif new:
            assert new != old, after
