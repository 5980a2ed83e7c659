import pytest

from planner.inputs.huggingface.config import model_values
from simulator.errors import InputError
from simulator.spec import Model

YARN = {"factor": 4, "original_max_position_embeddings": 32768}


def read(model_type, **config):
    return Model.parse(model_values({"model_type": model_type, **config}))


def test_both_layouts_of_the_rotary_keys_mean_the_same():
    old = read("qwen3", rope_theta=1e6, rope_scaling={"type": "yarn", **YARN})
    new = read("qwen3", rope_parameters={"rope_theta": "1e6", "rope_type": "yarn", **YARN})
    assert old == new
    scaling = new.numerics.rotary_scaling
    assert (new.numerics.rotary_base, scaling.kind, scaling.factor, scaling.original_positions) == (
        1e6,
        "yarn",
        4,
        32768,
    )


def test_windowed_layers_keep_their_own_base():
    by_type = {"full_attention": {"rope_theta": 2e6}, "sliding_attention": {"rope_theta": 2e4}}
    numerics = read("gemma3_text", rope_parameters=by_type).numerics
    assert numerics == read("gemma3_text", rope_theta=2e6, rope_local_base_freq=2e4).numerics
    assert (numerics.rotary_base, numerics.window_rotary_base) == (2e6, 2e4)


def test_routing():
    model = read("deepseek_v3", n_group=4, topk_group=2, routed_scaling_factor=2.0, norm_topk_prob=False)
    assert (model.moe.balancing, model.moe.groups, model.moe.top_groups) == ("bias", 4, 2)
    numerics = model.numerics
    assert (numerics.router_score, numerics.router_normalized, numerics.router_scale) == ("sigmoid", False, 2)
    assert numerics.router_loss_weight is None  # the config does not say, so it stays unknown
    assert read("deepseek_v2", num_experts_per_tok=6, n_group=8, topk_group=3).moe.groups is None  # greedy


def test_each_dropout_keeps_its_rate():
    numerics = read("llama", attention_dropout=0.05).numerics
    assert (numerics.attention_dropout, numerics.hidden_dropout) == (0.05, 0)


def test_a_null_turns_a_cap_off():
    numerics = read("gemma2", final_logit_softcapping=None).numerics
    assert (numerics.attention_softcap, numerics.logit_softcap) == (50, None)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"clip_qkv": 8}, "clipped"),
    ],
)
def test_what_no_key_holds_is_named(config, named):
    [what] = read("llama", **config).numerics.unexpressed
    assert named in what


def test_a_bad_value_names_the_configs_key():
    with pytest.raises(InputError, match="rope_theta"):
        read("llama", rope_theta="large")
