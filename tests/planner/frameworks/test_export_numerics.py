"""The whole model travels. tests/heavy shows that the frameworks build from these settings what they should."""

import pytest

import planner
from planner.frameworks.export import export
from simulator.errors import InputError
from simulator.spec.numerics import Numerics

YARN = {"kind": "yarn", "factor": 4, "original_positions": 2048}
KNOWN = {
    "rotary_base": 500000,
    "norm_epsilon": 1e-5,
    "activation": "silu",
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "init_std": 0.02,
    "router_score": "softmax",
    "router_normalized": True,
    "router_loss_weight": 0.01,
    "mtp_loss_weight": 0.1,
}
OTHERS = {
    "rotary_base": 1000000,
    "norm_epsilon": 1e-6,
    "activation": "quick_gelu",
    "hidden_dropout": 0.2,
    "attention_dropout": 0.2,
    "init_std": 0.006,
    "router_score": "sigmoid",
    "router_normalized": False,
    "router_loss_weight": 0.001,
    "mtp_loss_weight": 0.3,
    "rotary_share": 0.5,
    "rotary_scaling": {"kind": "llama3", "factor": 32, "original_positions": 8192},
    "rotary_interleaved": True,
    "window_rotary_base": 10000,
    "no_rotary_period": 4,
    "zero_centered_norm": True,
    "activation_limit": 7,
    "gate_offset": 1,
    "attention_scale": 0.1,
    "attention_softcap": 50,
    "logit_softcap": 30,
    "embedding_scale": 64,
    "router_scale": 2.5,
    "router_loss_scope": "sequence",
    "router_fp32": True,
    "router_z_loss_weight": 0.001,
    "router_bias_rate": 0.01,
    "unexpressed": ["ALiBi positions"],
}
MOE = {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024}
EVERY_PART = {"moe": MOE, "dropout": True, "mtp_layers": 1}


def exported(model, to=None, **settings):
    return planner.export(model, to, **{"device": "h100", "gpus": 64, "tp": 1} | settings)


def has(args, wanted):
    return f" {wanted} " in f" {' '.join(args)} "


@pytest.mark.parametrize("target", ["megatron", "mindspeed"])
def test_each_key_changes_the_flags_or_is_refused(make_plan, target):
    assert set(OTHERS) == set(Numerics.model_fields)
    for key, value in OTHERS.items():
        shape, known = EVERY_PART, KNOWN
        if key == "router_bias_rate":
            shape, known = EVERY_PART | {"moe": MOE | {"balancing": "bias"}}, KNOWN | {"router_score": "sigmoid"}
        before = export(make_plan(shape | {"numerics": known}), target).data["args"]
        try:
            assert export(make_plan(shape | {"numerics": known | {key: value}}), target).data["args"] != before, key
        except InputError as error:
            assert f"model.numerics.{key}" in str(error)


@pytest.mark.parametrize(
    ("preset", "wanted"),
    [
        ("llama3.2-1b", ["--rotary-base 500000", "--use-rope-scaling --rope-scaling-factor 32.0"]),
        ("qwen3-30b-a3b", ["--norm-epsilon 1e-06", "--moe-aux-loss-coeff 0.001"]),
        ("glm-4.5", ["--rotary-percent 0.5", "--moe-router-enable-expert-bias", "--mtp-loss-scaling-factor 0.3"]),
        ("qwen3-next-80b-a3b", ["--apply-layernorm-1p", "--rotary-percent 0.25"]),
        ("deepseek-v2-lite", ["--moe-router-pre-softmax", "--mscale-all-dim 0.707"]),
        ("deepseek-v3", ["--moe-router-num-groups 8 --moe-router-group-topk 4", "--rotary-scaling-factor 40.0"]),
        ("gpt-oss-20b", ["--quick-geglu", "--position-embedding-type yarn", "--activation-func-clamp-value 7.0"]),
        ("nemotron-h-56b", ["--position-embedding-type none", "--squared-relu"]),
    ],
)
def test_a_preset_needs_nothing_added(preset, wanted):
    written = exported(preset)
    assert [flags for flags in wanted if not has(written.data["args"], flags)] == []
    assert not any(warning.startswith("the plan lacks") for warning in written.warnings)


def test_the_warning_names_only_what_is_missing(make_plan):
    partly = {key: value for key, value in KNOWN.items() if key not in ("norm_epsilon", "router_loss_weight")}
    written = export(make_plan({"moe": MOE, "numerics": partly}, tp=8), "megatron")
    assert written.warnings[-1] == (
        "the plan lacks the norm's epsilon (--norm-epsilon, by default 1e-5); the balancing loss "
        "(--moe-aux-loss-coeff, by default 0). Give the model's config.json, or set model.numerics"
    )
    assert "--norm-epsilon" not in written.data["args"]


@pytest.mark.parametrize(
    ("shape", "numerics", "settings", "reason"),
    [
        ({}, {"activation": "gelu_tanh"}, {}, "no flag builds a gated MLP with gelu_tanh"),
        ({}, {"rotary_scaling": OTHERS["rotary_scaling"] | {"original_positions": 4096}}, {}, "from 8192"),
        ({}, {"rotary_scaling": OTHERS["rotary_scaling"]}, {"framework_version": "0.19"}, "the factor stays 8"),
        ({"mtp_layers": 1}, {"rotary_scaling": YARN}, {}, "yarn excludes MTP"),
        ({"moe": MOE | {"balancing": "bias"}}, {}, {}, "must use the sigmoid"),
    ],
)
def test_what_megatron_cannot_build_is_refused(make_plan, shape, numerics, settings, reason):
    with pytest.raises(InputError, match=reason):
        export(make_plan(shape | {"numerics": KNOWN | numerics}, **settings), "megatron")


def test_a_recipe_replaces_the_numerics_of_its_flavor():
    recipe = exported("qwen3-235b-a22b", framework="torchtitan", ep=8).text  # whose flavor has a base of 5,000,000
    assert "config.theta = 1000000.0" in recipe
    recipe = exported("deepseek-v3", framework="torchtitan", ep=8).text
    assert "MTPLoss.Config(global_vocab_size=decoder_vocab_size(model), mtp_scale=0.1)" in recipe


def test_a_toml_config_says_where_its_flavor_differs():
    def differences(preset):
        warnings = exported(preset, framework="torchtitan", framework_version="0.2.2").warnings
        return [warning.partition("which trains ")[2] for warning in warnings if "edit the flavor" in warning]

    assert differences("llama3.1-8b") == []
    assert differences("llama3-8b") == ["rotary_scaling (kind=llama3, factor=8.0, original_positions=8192) for none"]


def test_a_flavor_must_have_the_whole_shape():
    assert "your_flavor" not in exported("llama3-8b", framework="torchtitan").text
    assert "your_flavor" in exported(["llama3-8b", {"qkv_bias": True}], framework="torchtitan").text
    with pytest.raises(InputError, match="its llama3 models have no yarn scaling"):
        exported(["llama3-8b", {"numerics": {"rotary_scaling": YARN}}], framework="torchtitan")


def test_mindspeed_gets_a_spec_and_a_count_of_dense_layers():
    args = exported("deepseek-v2-lite", framework="mindspeed", device="910b", pp=2, vpp=2).data["args"]
    assert has(args, "--spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec")
    assert has(args, "--moe-layer-freq 1") and has(args, "--first-k-dense-replace 1")
    assert has(args, "--num-virtual-stages-per-pipeline-rank 2") and has(args, "--rope-scaling-type yarn")
    assert has(exported("qwen3-8b", framework="mindspeed", device="910b").data["args"], "layer_spec")


@pytest.mark.parametrize("flag", ["", "--moe-router-dtype fp32"])
def test_a_scripts_router_keeps_its_precision(tmp_path, flag):
    script = tmp_path / "train.sh"
    shape = "--num-layers 2 --hidden-size 1024 --num-attention-heads 8 --num-experts 8 --vocab-size 32768 --bf16"
    script.write_text(f"torchrun pretrain_gpt.py {shape} --seq-length 1024 --micro-batch-size 1 {flag}\n")
    assert has(exported(script, "megatron").data["args"], "--moe-router-dtype fp32") == bool(flag)


@pytest.mark.parametrize(
    ("precision", "dispatcher", "pads"),
    [("fp8", "deepep", True), ("fp8", "alltoall", False), ("bf16", "deepep", False)],
)
def test_only_deepep_is_told_to_pad_for_quantised_experts(precision, dispatcher, pads):
    """Megatron refuses the flag without fp8 or fp4."""
    job = {"device": "h100", "gpus": 8, "ep": 8, "precision": precision, "moe_dispatcher": dispatcher}
    assert ("--moe-router-padding-for-quantization" in planner.export("qwen3-30b-a3b", **job).data["args"]) == pads
