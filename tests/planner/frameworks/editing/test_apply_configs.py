"""`apply` on configs and on files of flags."""

import json
import re
import shutil
import tomllib
from itertools import pairwise

import pytest
import yaml

import planner
from planner.frameworks.apply import apply
from planner.frameworks.editing.dialect import ABSENT
from planner.frameworks.editing.documents import with_key
from simulator.errors import InputError

YAML = """\
# A run.
seq: &seq 4096   # tokens
model:
    flag: True
    name: 'old'
    offset:
      - 1
      - 2
    empty:
    same: *seq

    # about the text
    text: |
      two
      lines
flow: {a: 1, b: [1, 2]}
"""


@pytest.mark.parametrize(
    ("key", "value", "old", "new"),
    [
        ("seq", 8192, "4096", "8192"),
        ("model.flag", False, "True", "False"),
        ("model.name", "new", "'old'", "'new'"),
        ("model.offset", [[0, -1]], "\n      - 1\n      - 2", " [[0, -1]]"),
        ("model.empty", "Et*3|L", "empty:", 'empty: "Et*3|L"'),
        ("model.empty.deep", None, "empty:", "empty: {deep: null}"),
        ("model.same", 1, "*seq", "1"),
        ("model.new.deep", "no", "lines\n", 'lines\n    new:\n      deep: "no"\n'),
        ("model.offset", ABSENT, "    offset:\n      - 1\n      - 2\n", ""),
        ("model.lacking.deep", ABSENT, "", ""),
        ("flow.c", 3, "2]}", "2], c: 3}"),
        ("flow.a", ABSENT, "a: 1, ", ""),
        ("flow.b", ABSENT, ", b: [1, 2]", ""),
    ],
)
def test_a_yaml_key_changes_and_nothing_else(key, value, old, new):
    assert with_key(YAML, ".yaml", key, value) == YAML.replace(old, new, 1)


def test_json_keeps_its_layout():
    text = '{\n\t"é": 1e-4,\n\t"zero": {"stage": 1}\n}\n'
    assert with_key(text, ".json", "zero.stage", 3) == text.replace(": 1}", ": 3}")
    assert with_key(text, ".json", "bf16.enabled", True) == text.replace("1}\n", '1},\n\t"bf16": {"enabled": true}\n')
    assert with_key(text, ".json", "zero", ABSENT) == '{\n\t"é": 1e-4\n}\n'


DENSE = {"layers": 12, "hidden": 2048, "ffn_hidden": 6144, "heads": 16, "kv_heads": 4, "vocab": 50257}
ROUTED = DENSE | {"moe": {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024}}
PAIRS = 2


def own_and_other(legal_plans, framework, version):
    """Pairs of random plans for one model."""
    for model in (DENSE, ROUTED):
        models = {"only": model, "alternating": model}
        plans = legal_plans(framework, PAIRS + 1, seed=5, models=models, version=version)
        yield from pairwise(plans)


@pytest.mark.parametrize(
    ("framework", "version", "target", "name"),
    [
        ("megatron", None, "slurm", "train.sbatch"),
        ("megatron", None, "megatron", "flags.sh"),
        ("megatron", None, "megatron-bridge", "bridge.yaml"),
        ("mindspeed", None, "torchrun", "train.sh"),
        ("torchtitan", "0.2.2", "torchtitan-toml", "train.toml"),
        ("deepspeed", None, "deepspeed", "ds.json"),
        ("mindformers", None, "mindformers", "train.yaml"),
    ],
)
def test_one_plans_export_becomes_anothers(legal_plans, tmp_path, framework, version, target, name):
    path = tmp_path / name
    applied_count = 0
    for own, other in own_and_other(legal_plans, framework, version):
        try:
            path.write_text(planner.export(own, target).text)
            fresh = planner.export(other, target).text
        except InputError:
            continue
        if "Pipeline rank" in fresh + path.read_text() or "BY_PIPELINE_RANK" in fresh + path.read_text():
            continue
        apply(other, path).save()
        (tmp_path / f"fresh-{name}").write_text(fresh)
        known = {"model": own.model.to_dict(), "device": other.cluster.device, "gpus": 96, "seq_len": 2048}
        ours, theirs = (planner.estimate(tmp_path / file, **known) for file in (name, f"fresh-{name}"))
        assert ours.predicted.step_time_s == pytest.approx(theirs.predicted.step_time_s)
        applied_count += 1
    assert applied_count >= 2


@pytest.mark.parametrize(
    ("name", "known", "settings"),
    [
        (
            "launcher/torchtitan_llama3_8b.toml",
            {"gpus": 64},
            {"tp": 2, "pp": 2, "global_batch": 128, "recompute_layers": "all"},
        ),
        (
            "launcher/torchtitan_llama3_405b.toml",
            {"gpus": 512},
            {"tp": 4, "pp": 4, "vpp": 2, "micro_batch": 1, "global_batch": 256},
        ),
        ("launcher/nemo_llama3_1_70b.yaml", {"vocab": 128256}, {"tp": 8, "pp": 2, "vpp": 4, "recompute_layers": 2}),
        ("launcher/mindformers_qwen3_32b.yaml", {}, {"tp": 2, "pp": 2, "global_batch": 32, "recompute_layers": 3}),
        ("launcher/mindformers_llama3_1_70b_legacy.yaml", {}, {"pp": 4, "recompute_layers": 0}),
        ("launcher/mindspeed_args_llama_128k.yaml", {}, {"tp": 4, "cp": 2, "recompute_layers": 1}),
        (
            "launcher/mindspeed_fsdp2_qwen3_30b_a3b.yaml",
            {"model": "qwen3-30b-a3b", "gpus": 16, "micro_batch": 1},
            {"zero_group": 8, "global_batch": 64},
        ),
        (
            "launcher/deepspeed_zero3_auto.json",
            {"model": "llama3-8b", "gpus": 8, "seq_len": 2048, "micro_batch": 1, "global_batch": 8},
            {"zero": 2, "optimizer_offload": True},
        ),
        ("launcher/bridge_deepseek_v3.yaml", {"model": "deepseek-v3", "gpus": 1024}, {"ep": 32, "micro_batch": 2}),
        (
            "launcher/mindspeed_mm_qwen2.5vl_7b.json",
            {"gpus": 8, "seq_len": 4096, "global_batch": 32},
            {"pp": 4, "layers_per_stage": "4,8,8,8"},
        ),
        (
            "../cases/files/nanotron.yaml",
            {},
            {"tp": 1, "micro_batch": 3, "global_batch": 96, "recompute_layers": "all"},
        ),
        ("../cases/files/nested_flags.yaml", {"gpus": 8, "vocab": 32000}, {"tp": 2, "recompute_layers": 1}),
        ("../cases/files/experiment.yaml", {"gpus": 8, "model": "llama3-8b"}, {"tp": 1, "pp": 2, "vpp": 2}),
        ("../cases/files/swift_experts.sh", {"model": "qwen3-30b-a3b"}, {"tp": 1, "pp": 2, "vpp": 2, "ep": 4}),
        ("../cases/files/swift_lora.sh", {"model": "qwen3-8b"}, {"tp": 4, "recompute_modules": "none"}),
        (
            "simumax/strategy_tp2_pp1_dp4_mbs1_full_recompute.json",
            {"model": "llama3-8b"},
            {"tp": 1, "pp": 4, "recompute_layers": 0},
        ),
    ],
    ids=lambda value: value.split("/")[-1] if isinstance(value, str) else "",
)
def test_real_configs(shared, tmp_path, name, known, settings):
    original = shared / "samples" / name
    path = shutil.copyfile(original, tmp_path / original.name)
    plan = planner.estimate(path, device="h100", **known, **settings)
    applied = apply(plan, path)
    applied.save()
    assert planner.estimate(path, device="h100", **known).predicted == plan.predicted
    old_lines = original.read_text().splitlines()
    assert [line for line in old_lines if line.lstrip().startswith("#")] == [
        line for line in applied.text.splitlines() if line.lstrip().startswith("#")
    ]
    settings_lost = [line for line in old_lines if re.search("[:=]", line) and line not in applied.text]
    assert len(settings_lost) <= len(applied.changes)


TOML = """\
[model]
name = "llama3"
flavor = "8B"  # the small one

[training]
local_batch_size = 2
seq_len = 2048

[activation_checkpoint]
mode = 'none'
"""


def test_a_script_keeps_its_overrides_and_gets_a_copy_of_its_config(cli, tmp_path):
    (tmp_path / "job.toml").write_text(TOML)
    launch = "torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file $CONFIG"
    text = f"CONFIG=${{CONFIG:-./job.toml}}\nTP=2\n{launch} --parallelism.tensor_parallel_degree $TP\n"
    (path := tmp_path / "run.sh").write_text(text)
    plan = planner.estimate(path, device="h100", tp=4, micro_batch=4, recompute_layers="all")
    plan.save(tmp_path / "plan.yaml")
    assert cli("apply", tmp_path / "plan.yaml", path, "-o", tmp_path / "new.sh").status == 0
    assert (tmp_path / "new.sh").read_text() == text.replace("TP=2", "TP=4").replace("job.toml", "job.new.toml")
    assert (tmp_path / "job.toml").read_text() == TOML
    assert tomllib.loads((tmp_path / "job.new.toml").read_text())["activation_checkpoint"]["mode"] == "full"
    assert planner.estimate(tmp_path / "new.sh", device="h100").predicted == plan.predicted

    (tmp_path / "trial").mkdir()
    apply(plan, path, tmp_path / "trial/1.sh", further=lambda _: {"training.steps": 12}).save()
    assert tomllib.loads((tmp_path / "trial/job.1.toml").read_text())["training"]["steps"] == 12
    assert planner.estimate(tmp_path / "trial/1.sh", device="h100").predicted == plan.predicted


FLAGS = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 1000 --seq-length 256 --bf16"
FLAGS += " --micro-batch-size 1 --global-batch-size 64 --pipeline-model-parallel-size 2 --recompute-activations"


@pytest.mark.parametrize("name", ["flags.txt", "map.yaml", "export.json"])
def test_files_of_flags(tmp_path, name):
    groups = [f"--{group}".split() for group in FLAGS.split("--")[1:]]
    texts = {
        "flags.txt": "# Mine.\n" + "".join(" ".join(group) + "\n" for group in groups),
        "map.yaml": yaml.dump({"MODEL_ARGS": {flag: values[0] if values else True for flag, *values in groups}}),
        "export.json": json.dumps({"args": FLAGS.split()}),
    }
    (path := tmp_path / name).write_text(texts[name])
    plan = planner.estimate(path, device="h100", gpus=8, pp=4, layers_per_stage="1,3,2,2", recompute_modules="none")
    apply(plan, path).save()
    assert planner.estimate(path, device="h100", gpus=8).predicted == plan.predicted


def test_a_plan_file_of_ones_own(tmp_path):
    text = "# Ours.\nmodel: llama3-8b\ncluster: {device: h100, gpus: 16}\njob:\n  global_batch: 64  # agreed\n"
    (path := tmp_path / "job.yaml").write_text(text)
    plan = planner.estimate(path, tp=2, pp=2)
    assert apply(plan, path).text == text + "strategy:\n  tp: 2\n  pp: 2\n"


def test_what_a_format_cannot_say_is_listed_and_not_written(tmp_path):
    (path := tmp_path / "strategy.json").write_text('{"world_size": 8, "seq_len": 1024, "micro_batch_num": 8}')
    plan = planner.estimate(path, model="llama3-8b", device="h100", pp=4, layers_per_stage="7,10,8,7")
    with pytest.raises(InputError, match=r"(?s)would read back with strategy.layers_per_stage.*add pp_size: 4"):
        apply(plan, path)


SIZES = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 1000"
OTHERS = {
    "slime.sh": (
        f"ray job submit -- python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 {SIZES} \\\n"
        "  --rollout-batch-size 32 --use-dynamic-batch-size --max-tokens-per-gpu 4096 --context-parallel-size 2\n",
        {},
        {"cp": 1, "pp": 2, "gpus": 16},
        "--max-tokens-per-gpu 8192",
    ),
    "overrides.sh": (
        "torchrun --nproc_per_node 8 run_recipe.py model.tensor_model_parallel_size=2 train.micro_batch_size=1 \\\n"
        "  train.global_batch_size=64 model.seq_length=2048\n",
        {"model": "llama3-8b"},
        {"tp": 4, "pp": 2},
        "model.tensor_model_parallel_size=4",
    ),
    "matrix.yaml": (
        "perf_matrix:\n  h100:\n    num_gpus_8:\n      common: {seq_length: 2048, mbs: 1, gbs: 64, tp: 1, pp: 1}\n"
        "      bf16: {tp: 2}\n",
        {"model": "llama3-8b"},
        {"tp": 4, "pp": 2},
        "tp: 1, pp: 2}\n      bf16: {tp: 4}",
    ),
    "pynative.yaml": (
        "model:\n  model_type: qwen3\n  seq_length: 2048\ntraining:\n  local_batch_size: 1\n  global_batch_size: 64\n"
        "parallelism:\n  tensor_parallel: 2\n  data_parallel_shard_strategy: optim\n",
        {"gpus": 8},
        {"pp": 2, "layers_per_stage": "17,15", "recompute_layers": 2},
        '["0-16", "17-31"]',
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_rarer_formats(tmp_path, name):
    text, known, settings, expected = OTHERS[name]
    (path := tmp_path / name).write_text(text)
    plan = planner.estimate(path, device="h100", **known, **settings)
    apply(plan, path).save()
    assert expected in path.read_text()
    assert planner.estimate(path, device="h100", **known).predicted == plan.predicted
