import json
import shutil
from pathlib import Path

import pytest

from planner.inputs.loading import complete, gather, read_model
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.layers.counts import stored_parameters

CONFIGS = Path(__file__).parent / "configs"
SIMUMAX = "simumax_model.json simumax_strategy.json simumax_system.json"


def facts(folder, names, overrides):
    """A priced plan's values under their own names."""
    device = {} if "system" in names else {"device": "h100"}
    plan = priced(complete(gather([folder / name for name in names.split()], device | overrides)))
    parts = (plan.model.moe, plan.model, plan.cluster, plan.job, plan.strategy)
    return {key: value for part in parts if part for key, value in dict(part).items()} | {"framework": plan.framework}


def check(folder, names, overrides, expected):
    found = facts(folder, names, overrides)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("names", "overrides", "expected"),
    [
        # 34 places, with the embedding and the head, over 4 stages. The default recomputes every second layer.
        ("titan.toml", {"gpus": 32}, {"layers_per_stage": (8, 9, 8, 7), "recompute_layers": (4, 4, 4, 3), "vpp": 2}),
        (
            "titan.toml",
            {"gpus": 32},
            {"dp": 8, "zero": 3, "zero_group": 4, "micro_batch": 2, "global_batch": 64, "precision": "fp8"},
        ),
        ("titan.toml", {"gpus": 8, "model": "llama3-70b"}, {"layers_per_stage": (20, 21, 20, 19)}),
        ("pynative.yaml", {"gpus": 8}, {"layers_per_stage": (2, 3, 4, 1), "recompute_layers": (2, 1, 0, 1), "zero": 3}),
        ("mindformers.yaml", {}, {"gpus": 8, "global_batch": 32, "zero": 1, "ffn_hidden": 11008, "vocab": 32000}),
        ("mindformers.yaml", {}, {"layers_per_stage": (1, 3, 4, 2), "recompute_layers": (1, 1, 2, 0)}),
        (
            "mindspeed.yaml",
            {},
            {"framework": "mindspeed", "gpus": 16, "dp": 4, "kv_heads": 4, "gated_mlp": True, "cp_mode": "a2a"},
        ),
        (
            "nemo.yaml",
            {"model": "gpt2"},
            {"gpus": 8, "dp": 4, "precision": "bf16", "grad_dtype": "bf16", "zero": 1, "recompute_layers": 3},
        ),
        (
            "bridge.yaml",
            {"model": "llama3-8b", "gpus": 64},
            {"pp": 2, "vpp": 4, "micro_batch": 1, "recompute_modules": ("core_attn",)},
        ),
        (
            "bridge.yaml",
            {"model": "llama3-8b", "gpus": 64, "precision": "fp8"},
            {"micro_batch": 2, "grad_dtype": "bf16"},
        ),
        ("bridge.yaml", {"model": "llama3-8b", "device": "GB200"}, {"gpus": 16, "gpus_per_node": 4, "micro_batch": 4}),
        (
            "deepspeed.json",
            {"model": "gpt2", "seq_len": 512},
            {"gpus": 8, "zero": 3, "overlap_dp": True, "optimizer_offload": False},
        ),
        (
            SIMUMAX,
            {},
            {"global_batch": 16, "layers_per_stage": (4, 4, 2), "expert_ffn_hidden": 1024, "recompute_layers": 1},
        ),
        (
            " ".join(SIMUMAX.split()[::-1]),
            {},
            {"layers_per_stage": (4, 4, 2), "inter_node_gbit_per_gpu": 100, "gpus_per_node": 4},
        ),
    ],
)
def test_fixtures(names, overrides, expected):
    check(CONFIGS, names, overrides, expected)


DEEPSPEED = {"model": "llama3-8b", "gpus": 8, "seq_len": 2048, "micro_batch": 1, "global_batch": 8}
V3 = {"model": "deepseek-v3"}
A100 = "system_a100_pcie.json"


@pytest.mark.parametrize(
    ("names", "overrides", "expected"),
    [
        (
            "torchtitan_llama3_8b.toml",
            {"gpus": 64},
            {
                "dp": 64,
                "zero": 3,
                "global_batch": 64,
                "seq_len": 8192,
                "precision": "bf16",
                "recompute_modules": ("per_op",),
            },
        ),
        (
            "torchtitan_llama3_405b.toml",
            {"gpus": 128},
            {
                "layers": 126,
                "tp": 8,
                "overlap_tp": True,
                "micro_batch": 2,
                "recompute_layers": "all",
                "precision": "fp8",
            },
        ),
        (
            "torchtitan_deepseek_v3_16b.toml",
            {"gpus": 8},
            {"experts": 64, "ep": 8, "etp": 1, "micro_batch": 4, "compile": False},
        ),
        (
            "mindformers_deepseek3_671b.yaml",
            {},
            {
                "gpus": 256,
                "ep": 32,
                "layers_per_stage": (4,) * 15 + (1,),
                "mtp_layers": 1,
                "experts": 256,
                "heads": 128,
                "global_batch": 128,
                "optimizer_offload": True,
            },
        ),
        (
            "mindformers_qwen3_32b.yaml",
            {},
            {"gpus": 16, "layers_per_stage": (15, 15, 17, 17), "global_batch": 4, "recompute_layers": "all"},
        ),
        (
            "mindformers_llama3_1_70b_legacy.yaml",
            {},
            {"gpus": 64, "ffn_hidden": 28672, "kv_heads": 8, "global_batch": 256, "seq_len": 8192},
        ),
        (
            "nemo_llama3_1_70b.yaml",
            {"model": "llama3.1-70b"},
            {"tp": 4, "pp": 4, "vpp": 10, "cp": 2, "dp": 32, "global_batch": 2048, "recompute_layers": 0},
        ),
        (
            "nemo_mixtral_8x7b.yaml",
            {"model": "mixtral-8x7b"},
            {"vpp": 8, "ep": 8, "dp": 16, "precision": "bf16", "moe_routing": "balanced", "grad_dtype": "bf16"},
        ),
        (
            "bridge_deepseek_v3.yaml",
            V3,
            {"gpus": 1024, "tp": 2, "pp": 8, "vpp": 4, "ep": 64, "etp": 1, "global_batch": 8192},
        ),
        (
            "bridge_deepseek_v3.yaml",
            V3 | {"device": "b200"},
            {"gpus": 256, "tp": 1, "pp": 16, "vpp": 1, "ep": 8, "global_batch": 2048},
        ),
        ("bridge_deepseek_v3.yaml", V3 | {"device": "gb200"}, {"gpus": 256, "pp": 4, "vpp": 4, "ep": 64}),
        ("deepspeed_zero3_auto.json", DEEPSPEED, {"framework": "deepspeed", "zero": 3, "overlap_dp": False}),
        ("deepspeed_zero2_offload_auto.json", DEEPSPEED, {"zero": 2, "optimizer_offload": True}),
        (
            "deepspeed_zero1_bf16.json",
            {"model": "gpt2", "gpus": 1, "seq_len": 512},
            {"zero": 1, "micro_batch": 16, "global_batch": 16, "grad_dtype": "fp32"},
        ),
        (
            "mindspeed_args_llama_128k.yaml",
            {},
            {
                "layers": 4,
                "vocab": 32000,
                "gated_mlp": True,
                "tp": 2,
                "cp": 4,
                "dp": 1,
                "global_batch": 4,
                "seq_len": 131072,
            },
        ),
        (
            "mindspeed_fsdp2_qwen3_30b_a3b.yaml",
            {"model": "qwen3-30b-a3b", "gpus": 16, "micro_batch": 1},
            {"zero": 3, "seq_len": 4096, "recompute_layers": "all"},
        ),
        (
            f"../simumax/model_llama3-8b.json ../simumax/strategy_tp2_pp1_dp4_mbs1.json ../simumax/{A100}",
            {},
            {"dp": 4, "global_batch": 32, "recompute_layers": 0, "inter_node_gbit_per_gpu": 200},
        ),
        (
            "../simumax/model_llama2-tiny.json ../simumax/strategy_tp1_pp4_vp2_sync_mbs1_mbc8_no_ckpt.json",
            {},
            {"pp": 4, "vpp": 2, "global_batch": 16},
        ),
        (
            "../simumax/model_llama3-8b.json ../simumax/strategy_tp2_pp1_dp4_mbs1_full_recompute.json",
            {},
            {"recompute_layers": 12},
        ),
        (
            "../simumax/model_mixtral-8x7b.json ../simumax/strategy_ep4_pp2_dp4_mbs1_selective_recompute.json",
            {},
            {"ep": 4, "recompute_modules": ("core_attn", "layernorm", "mlp", "moe")},
        ),
    ],
)
def test_samples(shared, names, overrides, expected):
    check(shared / "samples/launcher", names, overrides, expected)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("launcher/mindformers_deepseek3_671b.yaml", "deepseek-v3"),
        ("launcher/mindformers_qwen3_32b.yaml", "qwen3-32b"),
        ("launcher/mindformers_llama3_1_70b_legacy.yaml", "llama3.1-70b"),
        ("simumax/model_deepseekv3.json", "deepseek-v3"),
        ("simumax/model_mixtral-8x7b.json", "mixtral-8x7b"),
    ],
)
def test_sample_models_are_the_published_ones(shared, name, preset):
    own, published = (
        read_model(gather(given, {})).replace(mtp_layers=0) for given in (shared / "samples" / name, preset)
    )
    assert stored_parameters(own) == stored_parameters(published)


@pytest.mark.parametrize(
    ("name", "flavor", "preset"),
    [
        ("llama3", "70B", "llama3-70b"),
        ("llama3", "405B", "llama3.1-405b"),
        ("llama3", "8B_flex", "llama3-8b"),
        ("qwen3", "14B", "qwen3-14b"),
        ("qwen3", "235B-A22B", "qwen3-235b-a22b"),
        ("deepseek_v3", "16B", "deepseek-v2-lite"),
        ("deepseek_v3", "671B", "deepseek-v3"),
        ("gpt_oss", "120b", "gpt-oss-120b"),
    ],
)
def test_torchtitans_flavors_are_the_published_models(tmp_path, name, flavor, preset):
    (tmp_path / "job.toml").write_text(f'[model]\nname = "{name}"\nflavor = "{flavor}"\n')
    own, published = (read_model(gather(given, {})).replace(mtp_layers=0) for given in (tmp_path / "job.toml", preset))
    assert stored_parameters(own) == stored_parameters(published)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("titan.toml", ["cluster.gpus", "--gpus", "--device"]),
        ("nemo.yaml", ["model.vocab", "tokenizer", "--model"]),
        ("deepspeed.json", ["--model", "--seq-len"]),
        ("bridge.yaml", ["--model", "h100 x 8, h100 x 64, gb200 x 16"]),
        ("simumax_strategy.json", ["--model"]),
    ],
)
def test_one_message_names_all_that_is_missing(name, words):
    with pytest.raises(InputError) as error:
        complete(gather(CONFIGS / name, {}))
    assert [word for word in words if word not in str(error.value)] == []


@pytest.mark.parametrize("order", [1, -1])
def test_another_input_supplies_the_vocabulary(order):
    model = read_model(gather([CONFIGS / "nemo.yaml", {"vocab": 50000}][::order], {}))
    assert (model.name, model.vocab, model.ffn_hidden, model.learned_positions) == ("small", 50000, 3072, 2048)


def test_an_override_supplies_the_vocabulary():
    assert read_model(gather(CONFIGS / "nemo.yaml", {"vocab": "32000"})).vocab == 32000


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "deep.toml").write_text(
        "[training]\nseq_len" + ".a" * 1500 + " = 1\n[parallelism]\ndisable_loss_parallel" + ".a" * 1500 + " = 1"
    )
    with pytest.raises(InputError, match="nested too deeply"):
        gather(tmp_path / "deep.toml", {})


def test_a_model_of_other_sizes_is_noted():
    reading = gather(CONFIGS / "mindformers.yaml", {"model": "llama3-8b"})
    assert "layers 32 for 10" in reading.notes[-1]
    assert "layers_per_stage" not in reading.values["strategy"]


def test_auto_is_unknown(tmp_path):
    auto = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    (tmp_path / "ds.json").write_text(
        json.dumps(auto | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}})
    )
    assert {"job.global_batch", "strategy.micro_batch"} <= gather(tmp_path / "ds.json", {}).unknown.keys()
    (tmp_path / "run.sh").write_text(
        "torchrun --nproc_per_node 4 train.py --deepspeed ds.json --per_device_train_batch_size 2 "
        "--gradient_accumulation_steps 8 --model_max_length 512 --gradient_checkpointing True --fp16"
    )
    check(
        tmp_path,
        "run.sh",
        {"model": "gpt2"},
        {"zero": 2, "global_batch": 64, "recompute_layers": "all", "precision": "fp16"},
    )


def test_the_memory_cap_becomes_the_margin():
    device = {"name": "npu", "like": "ascend-910b", "memory_gib": 60}
    assert complete(gather(CONFIGS / "mindformers.yaml", {"device": device})).margin_gib == 10
    assert complete(gather(CONFIGS / "mindformers.yaml", {"device": device, "margin_gib": 1})).margin_gib == 1


def test_base_config(tmp_path):
    shutil.copy(CONFIGS / "mindformers.yaml", tmp_path)
    (tmp_path / "top.yaml").write_text("base_config: [mindformers.yaml]\nparallel_config: {model_parallel: 4}")
    check(tmp_path, "top.yaml", {}, {"tp": 4, "pp": 2, "layers": 10})
    (tmp_path / "loop.yaml").write_text("base_config: loop.yaml\nparallel_config: {}")
    with pytest.raises(InputError, match="limit"):
        gather(tmp_path / "loop.yaml", {})


@pytest.mark.parametrize(
    ("text", "suggestion"),
    [
        ("layers: 2\nhidden_size: 64\nheads: 2\nffn_hidden: 8\nvocab: 9", "hidden"),
        ("model: gpt2\nstrategy: {micro_batch_size: 2}\ncluster: {device: a100}", "micro_batch"),
        ("model: gpt2\nstratgy: {tp: 2}", "strategy"),
        ("model: {layers: 2, hidden: 8, ffn_hidden: 8, heads: 2, vocab: 9, micro_batch_size: 1}", "unknown key"),
    ],
)
def test_our_own_format_keeps_its_suggestions(tmp_path, text, suggestion):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(InputError, match=suggestion):
        complete(gather(tmp_path / "plan.yaml", {"device": "a100"}))
