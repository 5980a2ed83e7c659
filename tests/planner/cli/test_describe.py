import json

import pytest

from planner import catalog

# Billions, as published with the weights or in the papers: all parameters, and the active ones.
PUBLISHED = {
    "llama2-7b": "6.74",
    "llama2-13b": "13.0",
    "llama2-70b": "69.0",
    "llama3-8b": "8.03",
    "llama3-70b": "70.6",
    "llama3.1-8b": "8.03",
    "llama3.1-70b": "70.6",
    "llama3.1-405b": "406",
    "llama3.2-1b": "1.24",
    "llama3.2-3b": "3.21",
    "gpt2": "0.124",
    "gpt3-175b": "174.6",
    "mistral-7b": "7.24",
    "mixtral-8x7b": "46.7 12.9",
    "mixtral-8x22b": "141 39",
    "qwen2.5-7b": "7.62",
    "qwen2.5-14b": "14.8",
    "qwen2.5-32b": "32.8",
    "qwen2.5-72b": "72.7",
    "qwen2.5-vl-7b": "8.29",
    "qwen3-8b": "8.2",
    "qwen3-14b": "14.8",
    "qwen3-32b": "32.8",
    "qwen3-30b-a3b": "30.5 3",
    "qwen3-235b-a22b": "235 22",
    "qwen3-next-80b-a3b": "80",
    "deepseek-v2-lite": "15.7",
    "deepseek-v3": "671",
    "kimi-k2": "1026",
    "gemma2-9b": "9.24",
    "gemma3-27b": "27.0",
    "gpt-oss-20b": "20.91",
    "gpt-oss-120b": "116.83",
    "glm-4.5": "352.8",  # without its MTP layer
    "phi-4": "14.7",
    "nemotron-h-56b": "56.3",
    "t5-v1.1-xxl": "11.1",
}


@pytest.mark.parametrize("name", catalog.names("models"))
def test_presets_have_their_published_size(cli, name):
    described = cli("describe", name, "--json").json()
    counts = (described["parameters"] + described["other_parameters"], described["active_parameters"])
    for count, published in zip(counts, PUBLISHED[name].split(), strict=False):
        assert f"{count / 1e9:.{len(published.partition('.')[2])}f}" == published


def test_text_shows_the_shape_and_counts(cli):
    out = cli("describe", "DeepSeek-V3").out
    for words in ("671,026,404,352", "3 x attention+mlp, 58 x attention+moe", "8 of 256"):
        assert words in out


def test_the_described_model_reads_back(cli, tmp_path):
    described = cli("describe", "qwen2.5-vl-7b", "--json").json()
    (path := tmp_path / "model.json").write_text(json.dumps(described["model"]))
    assert cli("describe", path, "--json").json() == described


@pytest.mark.parametrize(
    ("typed", "preset"),
    [
        *((typed, "llama3-70b") for typed in ("Llama-3-70B", "llama_3_70b", "LLAMA3-70B", "Llama 3 70B")),
        *((typed, "llama3.1-8b") for typed in ("Llama-3.1-8B", "llama3_1_8b")),
        ("Qwen3_30B_A3B", "qwen3-30b-a3b"),
        ("GPT-2", "gpt2"),
        ("GLM4.5", "glm-4.5"),
        *((typed, None) for typed in ("qwen2-57b", "qwen2-5.7b", "llama3-18b", "llama370b", "qwen3-1.4b")),
    ],
)
def test_a_preset_as_people_type_it(cli, typed, preset):
    done = cli("describe", typed, "--json")
    assert (done.json()["model"]["name"] if done.status == 0 else None) == preset


def test_a_misspelt_preset(cli):
    result = cli("describe", "lama3-8b")
    assert result.status == 2 and "did you mean 'llama3-8b'" in result.err


def test_presets_lists_what_the_flags_take(cli):
    listed, text = cli("presets", "--json").json(), cli("presets").out
    for kind in ("models", "devices", "frameworks", "spaces"):
        assert [entry["name"] for entry in listed[kind]] == list(catalog.names(kind))
        assert all(name in text for name in catalog.names(kind))
    assert "a100" in next(device for device in listed["devices"] if device["name"] == "a100-sxm-80gb")["aliases"]
    assert "llama" in listed["huggingface_model_types"]
