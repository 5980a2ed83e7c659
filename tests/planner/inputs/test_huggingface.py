import json

import pytest

from planner import catalog
from planner.inputs.huggingface.config import model_types, model_values
from planner.inputs.loading import gather, read_model
from simulator.errors import InputError
from simulator.layers.counts import count_parameters
from simulator.spec import Model

SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}
SMALL_PARAMETERS = 2 * 1000 * 64 + 64 + 4 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 160 + 2 * 64)


def model(**changes):
    return Model.parse(model_values(SMALL | changes))


def test_a_file_or_its_folder(cli, tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    (folder / "config.json").write_text("\ufeff" + json.dumps(SMALL, indent=1).replace("\n", "\r\n"), encoding="utf-8")
    for given in (folder, folder / "config.json"):
        described = cli("describe", given, "--json").json()
        assert (described["model"]["name"], described["parameters"]) == ("my model", SMALL_PARAMETERS)


def test_real_configs_count_as_transformers_counts_them(shared):
    folder = shared / "samples" / "hf-config"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        counts = count_parameters(read_model(gather(folder / f"{name}.json", {})))
        assert counts.parameters == pytest.approx(expected["parameters"], rel=1e-6), name
        whole = expected.get("parameters_with_vision", expected["parameters"])
        assert counts.other_parameters == pytest.approx(whole - expected["parameters"], rel=1e-4), name


@pytest.mark.parametrize(
    ("preset", "sample"),
    [
        *((name, name) for name in ("deepseek-v2-lite", "deepseek-v3", "glm-4.5", "gpt-oss-20b", "gpt2", "phi-4")),
        *((name, name) for name in ("nemotron-h-56b", "qwen2.5-vl-7b", "qwen3-next-80b-a3b", "t5-v1.1-xxl")),
        ("gemma2-9b", "gemma-2-9b"),
    ],
)
def test_a_preset_is_the_same_model_as_its_config(shared, preset, sample):
    def shape(given):
        read = read_model(gather(given, {}))
        values = read.to_dict() | {"name": "", "layer_pattern": read.layer_kinds()}
        for encoder in values["encoders"]:
            encoder["head_dim"] = encoder["head_dim"] or encoder["hidden"] // encoder["heads"]
        return values

    of_preset = shape(preset)
    of_config = shape(shared / "samples" / "hf-config" / f"{sample}.json")
    if preset == "gpt-oss-20b":
        del of_config["numerics"]["router_loss_weight"]  # the preset says why
    assert of_preset.pop("numerics").items() >= of_config.pop("numerics").items()  # a config lacks some loss weights
    assert of_preset == of_config


@pytest.mark.parametrize("model_type", model_types())
def test_every_known_type_can_be_priced(cli, tmp_path, model_type):
    config = {"model_type": model_type, "text_config": {}, "num_experts_per_tok": 2}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    result = cli("estimate", path, "--device", "h100", "--gpus", 8, "--tp", 1, "--global-batch", 8, "--json")
    assert result.status == 0, result.err
    assert result.json()["predicted"]["step_time_s"] > 0


@pytest.mark.parametrize(
    ("changes", "added"),
    [
        ({"attention_bias": True}, 4 * (64 + 32 + 32 + 64)),
        ({"mlp_bias": "true"}, 4 * (160 + 160 + 64)),
        ({"tie_word_embeddings": True}, -1000 * 64),
        ({"num_key_value_heads": None}, 4 * 2 * 64 * 32),
        ({"hidden_size": "64", "vocab_size": 1e3, "head_dim": None, "attention_bias": None}, 0),
        ({"model_type": "qwen2"}, 4 * (64 + 32 + 32)),
        ({"model_type": "olmo"}, -9 * 64),
        ({"model_type": "cohere", "tie_word_embeddings": False}, -4 * 64),
    ],
)
def test_options_change_the_count(changes, added):
    assert count_parameters(model(**changes)).parameters == SMALL_PARAMETERS + added


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({"model_type": "mistral"}, "window+mlp " * 4),
        ({"model_type": "mistral", "sliding_window": None}, "attention+mlp " * 4),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0}, "attention+mlp " * 4),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3},
            "attention+mlp " * 3 + "window+mlp",
        ),
        ({"model_type": "gemma2"}, "window+mlp attention+mlp " * 2),
        (
            {"model_type": "gemma2", "layer_types": ["full_attention", "sliding_attention"] * 2},
            "attention+mlp window+mlp " * 2,
        ),
        (
            {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [1]},
            "attention+mlp " * 3 + "attention+moe",
        ),
        (
            {"model_type": "llama4_text", "interleave_moe_layer_step": 2},
            "window+mlp window+moe window+mlp attention+moe",
        ),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 9}, "attention+mlp " * 4),
        ({"model_type": "qwen3_next", "full_attention_interval": 2}, "linear+moe attention+moe " * 2),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-*E"}, "mamba mlp attention moe"),
    ],
)
def test_layer_kinds(changes, kinds):
    assert model(**changes).layer_kinds() == kinds.split()


def test_leading_dense_layers_need_no_pattern():
    deepseek = model(model_type="deepseek_v3", first_k_dense_replace=1)
    assert (deepseek.layer_pattern, deepseek.moe.dense_layers) == ((), 1)


def test_assumptions_are_noted():
    notes = []
    model_values({"model_type": "llama", "hiden_size": 64}, notes)
    assert "hidden_size" in notes[0]
    values = model_values({"model_type": "llava", "text_config": SMALL}, notes := [])
    assert [encoder["kind"] for encoder in Model.parse(values).to_dict()["encoders"]] == ["vision", "projector"]
    assert "577 tokens" in notes[0]  # 336 pixels in patches of 14, and the class token
    model_values(SMALL, notes := [])
    assert notes == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama5"}, "unknown model_type 'llama5'"),
        ({"model_type": None}, "model_type is not set"),
        ({"model_type": ["llama"]}, "model_type: expected text"),
        ({"model_type": "llava", "text_config": {"model_type": "rwkv"}}, "unknown text_config.model_type 'rwkv'"),
        ({"model_type": "llava", "text_config": 3}, "text_config: expected keys and values"),
        ({"model_type": "gemma3"}, "text_config is missing"),
        ({"hidden_size": "wide"}, "hidden_size: expected a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads: should be from 1"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: should be from 1 to 4096"),
        ({"model_type": "gpt2", "n_embd": 1.5}, "n_embd: expected a whole number"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "lists 1 layers, but the model has 4"),
        ({"model_type": "gemma2", "layer_types": ["conv"] * 4}, "unknown layer type 'conv'"),
        ({"model_type": "opt", "word_embed_proj_dim": 32}, "does not model"),
    ],
)
def test_bad_configs_get_one_message(cli, tmp_path, changes, message):
    (path := tmp_path / "config.json").write_text(json.dumps(SMALL | changes))
    result = cli("describe", path)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_a_config_must_be_a_mapping():
    with pytest.raises(InputError, match="expected keys and values"):
        model_values([])


def test_our_own_json_is_left_to_its_reader(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(catalog.entry("models", "llama3-8b")))
    assert read_model(gather(path, {})).hidden == 4096
