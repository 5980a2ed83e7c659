"""Recent families' layer kinds, on small configs whose sizes are worked out by hand."""

import json

import pytest

import planner
from planner.inputs.huggingface.config import model_values
from simulator.layers.counts import count_parameters
from simulator.spec import Model

HIDDEN, VOCAB = 256, 1000
SMALL = {"hidden_size": HIDDEN, "vocab_size": VOCAB, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
V4 = SMALL | EXPERTS | {"model_type": "deepseek_v4", "num_hidden_layers": 3, "q_lora_rank": 64, "o_lora_rank": 32}
V4 |= {"compress_ratios": [0, 4, 128], "num_key_value_heads": 1, "qk_rope_head_dim": 8}
NEMOTRON = SMALL | EXPERTS | {"model_type": "nemotron_h", "hybrid_override_pattern": "*E"}
JOB = {"device": "h100", "gpus": 8, "global_batch": 8, "framework": "generic", "micro_batch": 1}


def parameters(config):
    return count_parameters(Model.parse(model_values(config))).parameters


def notes(config):
    found = []
    model_values(config, found)
    return " ".join(found)


def causes(config, **settings):
    return planner.estimate({"model": model_values(config)}, **JOB | settings).predicted.time_by_cause_s


def test_windowed_layers_have_their_own_heads():
    config = SMALL | {"model_type": "mimo_v2_flash", "num_hidden_layers": 2, "intermediate_size": 512, "v_head_dim": 16}
    config |= {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0], "swa_num_key_value_heads": 4}
    queries_and_output = HIDDEN * 8 * (32 + 16)
    keys_and_values = HIDDEN * (2 + 4) * (32 + 16)
    mlp_and_norms = 3 * HIDDEN * 512 + 2 * HIDDEN
    sinks = 8
    ends = 2 * VOCAB * HIDDEN + HIDDEN
    assert parameters(config) == 2 * (queries_and_output + mlp_and_norms) + keys_and_values + sinks + ends


def test_latent_experts_are_narrower_and_send_less():
    latent = NEMOTRON | {"moe_latent_size": 64}
    assert parameters(NEMOTRON) - parameters(latent) == 8 * 2 * 64 * (HIDDEN - 64) - 2 * HIDDEN * 64
    large = {"ep": 8, "seq_len": 2**20, "moe_routing": "balanced"}  # so that latency does not count
    assert causes(latent, **large)["ep"] / causes(NEMOTRON, **large)["ep"] == pytest.approx(64 / HIDDEN, rel=0.2)


def test_sparse_attention_grows_linearly_with_the_sequence():
    config = SMALL | {"model_type": "minimax_m3", "num_hidden_layers": 2, "moe_layer_freq": [0, 0]}
    sparse = config | {"sparse_attention_config": {"sparse_attention_freq": [1, 1]}}
    for given, growth in ((config, 4), (sparse, 2)):
        short, long = (causes(given, seq_len=length)["attention"] for length in (65536, 131072))
        assert long / short == pytest.approx(growth, rel=0.03)


def test_hyper_connections_carry_every_stream_between_layers():
    assert Model.parse(model_values(V4)).layer_kinds() == ["window+moe", "csa+moe", "hca+moe"]
    settings = JOB | {"seq_len": 4096, "recompute_layers": "all"}
    deeper = V4 | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4]}
    few, more = (
        planner.estimate({"model": model_values(c)}, **settings).predicted.memory_by_rank[0] for c in (V4, deeper)
    )
    assert (more.activations_gib - few.activations_gib) * 2**30 == pytest.approx(4 * 4096 * HIDDEN * 2)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (SMALL | {"model_type": "minimax_m2", "use_mtp": True, "num_mtp_modules": 2}, "num_mtp_modules"),
        (SMALL | {"model_type": "llama", "num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        (NEMOTRON | {"use_bias": True}, "use_bias"),
    ],
)
def test_an_unused_key_that_changes_the_shape_is_named(config, named):
    assert named in notes(config)
    assert named not in notes(config | {named: 0})


def test_published_configs_raise_no_false_alarm(shared):
    for path in (shared / "samples").glob("hf-config*/*.json"):
        if path.name != "expected.json":
            assert "may change" not in notes(json.loads(path.read_text())), path.name


def test_published_configs_can_be_planned(shared):
    for path in (shared / "samples/hf-config-recent").glob("*.json"):
        plan = planner.estimate(path, **JOB | {"gpus": 256, "global_batch": 1024, "tp": 2, "pp": 4, "ep": 8})
        assert 0.02 < plan.predicted.mfu < 0.6, path.name
