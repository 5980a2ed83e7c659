"""No setting passes unseen: for every reader, an unknown or a misspelt one changes the messages."""

import copy
import json
import random
import re
import string
import tomllib
from pathlib import Path

import pytest
import yaml

from planner import catalog
from planner.inputs.accounting import inventory, looks_decisive
from planner.inputs.loading import complete, gather
from simulator.errors import InputError

CONFIGS = Path(__file__).parent / "configs"
SOURCES = Path(__file__).parents[3] / "planner/frameworks"
SHAPE = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 1000 --max-position-embeddings 512 "
JOB = "--seq-length 512 --micro-batch-size 1 --global-batch-size 8 --bf16 --lr 1e-4 --log-interval 1 "
MEGATRON = f"{SHAPE}{JOB}--tensor-model-parallel-size 2 --swiglu --use-distributed-optimizer --save out"
TORCHRUN = "torchrun --nproc_per_node 8 pretrain_gpt.py "
COMMANDS = {
    "megatron.sh": TORCHRUN + MEGATRON,
    "flags.txt": MEGATRON,
    "mindspeed.sh": f"{TORCHRUN}{MEGATRON} --use-fused-swiglu --use-fused-rmsnorm --no-shared-storage",
    "megatron_deepspeed.sh": f"{TORCHRUN}{SHAPE}{JOB}--deepspeed --zero-stage 1 --train-tokens 1000",
    "swift.sh": "NPROC_PER_NODE=8 megatron sft --model qwen3-8b --max_length 512 --packing true --tuner_type lora "
    "--lora_rank 4 --tensor_model_parallel_size 2 --output_dir out",
    "trainer.sh": "torchrun --nproc_per_node 8 train.py --model_name_or_path qwen3-8b --per_device_train_batch_size 1 "
    "--max_length 512 --bf16 --gradient_checkpointing --learning_rate 1e-5 --output_dir out",
    "swift_sft.sh": "NPROC_PER_NODE=8 swift sft --model qwen3-8b --tuner_type lora --max_length 512 --output_dir out",
    "slime.sh": f"python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 {SHAPE}--rollout-batch-size 32 "
    "--use-dynamic-batch-size --max-tokens-per-gpu 4096 --tensor-model-parallel-size 2 --eps-clip 0.2",
}
WRITTEN_HERE = {
    "map.yaml": {"MODEL_ARGS": {flag: value or True for flag, value in re.findall(r"(--\S+) ?(\w\S*)?", MEGATRON)}},
    "plan.yaml": {"model": "llama3-8b", "job": {"seq_len": 512}, "strategy": {"tp": 2}},
    "accelerate.yaml": {
        "distributed_type": "FSDP",
        "num_processes": 8,
        "mixed_precision": "bf16",
        "fsdp_config": {"fsdp_version": 2, "fsdp_offload_params": False},
    },
    "factory.yaml": {
        "model_name_or_path": "qwen3-8b",
        "stage": "sft",
        "finetuning_type": "lora",
        "cutoff_len": 512,
        "per_device_train_batch_size": 1,
        "logging_steps": 1,
    },
    "axolotl.yaml": {"base_model": "qwen3-8b", "sequence_len": 512, "micro_batch_size": 1, "learning_rate": 1e-5},
    "bridge_overrides.yaml": {
        "model": {"tensor_model_parallel_size": 2, "seq_length": 512, "num_layers": 4},
        "train": {"micro_batch_size": 1, "global_batch_size": 8, "train_iters": 10},
        "optimizer": {"lr": 1e-4},
        "logger": {"log_interval": 1},
        "peft": {"dim": 8},
    },
}
# Sections that may hold anything: SimuMax's tables of efficiencies, and a matrix's runs for other devices.
FREE_FORM = re.compile(r"accelerator\.(op|bandwidth)|networks|perf_matrix(?!\.h100\.num_gpus_8\.common\.)")
GIVEN = {"device": "h100", "gpus": 8}


def messages(path):
    try:
        reading = gather(path, GIVEN)
    except InputError as error:
        return [str(error)]
    try:
        complete(reading)
    except InputError as error:
        return [*reading.notes, str(error)]
    return reading.notes


def misspelt(name, rng):
    at = rng.choice([index for index, letter in enumerate(name) if letter.isalpha()])
    doubled = name[:at] + name[at] + name[at:]
    replaced = name[:at] + ("q" if name[at] != "q" else "z") + name[at + 1 :]
    return rng.choice([doubled, replaced])


def invented(rng):
    return "_".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(2))


def save(path, data):
    if path.suffix == ".toml":
        tables = {name: table for name, table in data.items() if isinstance(table, dict)}
        lines = [f"{key} = {json.dumps(value)}" for key, value in data.items() if key not in tables]
        for name, table in tables.items():
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        path.write_text("\n".join(lines))
    else:
        path.write_text(json.dumps(data))


def sections(data, path=()):
    yield path
    for key, value in data.items():
        if isinstance(value, dict):
            yield from sections(value, (*path, key))


def section_of(data, path):
    for key in path:
        data = data[key]
    return data


def changed_files(data, rng):
    """Each section with a key more, and each key misspelt."""
    for path in sections(data):
        for key in [None, *section_of(data, path)]:
            if FREE_FORM.match(".".join([*path, key or ""])):
                continue
            changed = copy.deepcopy(data)
            section = section_of(changed, path)
            if key is None:
                dashes = "--" if path == ("MODEL_ARGS",) else ""
                section[dashes + invented(rng)] = rng.choice([1, 0, True, False, "word"])
            else:
                section[misspelt(key, rng)] = section.pop(key)
            yield (*path, key), changed


@pytest.mark.parametrize("name", [*sorted(path.name for path in CONFIGS.iterdir()), *WRITTEN_HERE])
def test_in_a_config(name, tmp_path):
    parse = tomllib.loads if name.endswith(".toml") else yaml.safe_load
    data = WRITTEN_HERE.get(name) or parse((CONFIGS / name).read_text())
    path = tmp_path / name
    save(path, data)
    gather(path, GIVEN)  # the file itself is read
    before = messages(path)
    assert not [line for line in before if line.startswith("unknown")]
    unseen = []
    for where, changed in changed_files(data, random.Random(name)):
        save(path, changed)
        # FlagScale makes a flag of each key, whatever its group is called.
        is_group = name == "flagscale.yaml" and where in sections(data)
        if messages(path) == before and not is_group:
            unseen.append(where)
    assert unseen == []


@pytest.mark.parametrize("name", COMMANDS)
def test_in_a_command(name, tmp_path):
    rng = random.Random(name)
    words = COMMANDS[name].split()
    path = tmp_path / name
    path.write_text(COMMANDS[name])
    gather(path, GIVEN)
    before = messages(path)
    assert not [line for line in before if line.startswith("unknown")]
    changes = [[*words, f"--{invented(rng)}", *value] for value in ([], ["0"], ["false"], ["word"])]
    for index, word in enumerate(words):
        if word.startswith("--") and word != "--nproc_per_node":  # the launcher's options are not the reader's
            changes.append([*words[:index], misspelt(word, rng), *words[index + 1 :]])
    for changed in changes:
        path.write_text(" ".join(changed))
        assert messages(path) != before, set(changed) - set(words)


@pytest.mark.parametrize("name", catalog.names("settings"))
def test_what_an_inventory_calls_read_is_named_by_a_reader(name):
    code = "".join(path.read_text() for path in SOURCES.rglob("*.py") if not path.name.startswith("write"))
    words = set(re.findall(r"\w+", code))
    keys = {setting.rpartition(".")[2] for setting, entry in inventory(name).names.items() if entry.kind == "read"}
    # Readers build some names from their parts.
    stems = {
        key: re.sub(r"^fsdp_|^parallelism_config_|(_parallel_degree|(?<=[sc]p)_size)$", "", key) for key in keys - words
    }
    assert {key for key, stem in stems.items() if stem not in words} == set()


@pytest.mark.parametrize(
    ("name", "is_decisive"),
    [
        ("custom_pipeline_layers", True),
        ("num_attention_heads_kv", True),
        ("sequence-parallel-size", True),
        ("data_parallel_shards", True),
        ("no_tie_embed_logits", True),
        ("wandb_group", False),
        ("moe_log_interval", False),
        ("eval_batch", False),
        ("slack_channel", False),
    ],
)
def test_which_unknown_settings_raise_a_doubt(name, is_decisive):
    assert looks_decisive(name) == is_decisive


def test_a_doubt_stands_beside_each_verdict_and_is_saved(cli, tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(f"{TORCHRUN}{MEGATRON} --layer-split 3,5 --slack-channel runs")
    result = cli("estimate", script, "--device", "h100", "-o", tmp_path / "plan.yaml")
    assert "left out: --layer-split, --slack-channel" in result.err
    for output in (result.out, cli("estimate", tmp_path / "plan.yaml").out):
        (verdict,) = [line for line in output.splitlines() if "to spare" in line]
        assert "in doubt: --layer-split may" in verdict
    script.write_text(
        f"{TORCHRUN}{MEGATRON} --layer-split 3,5 --num-layers 7 --pipeline-model-parallel-size 2 --tp-comm-overlap"
    )
    refusals = [
        line for line in cli("estimate", script, "--device", "h100").err.split("warning") if "would refuse" in line
    ]
    assert len(refusals) == 2
    assert all("in doubt" in " ".join(line.split()) for line in refusals)


def test_flags_beside_a_config_are_named(tmp_path):
    (tmp_path / "job.toml").write_text((CONFIGS / "titan.toml").read_text())
    command = "torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file job.toml --training.steps 5"
    (tmp_path / "run.sh").write_text(command + " --layer-split 3,5")
    reading = gather(tmp_path / "run.sh", GIVEN)
    assert (reading.doubts, reading.notes) == (
        ["--layer-split"],
        ["flags that are not the config's, and left out: --layer-split"],
    )


def test_many_unknown_settings_make_one_short_warning(tmp_path):
    path = tmp_path / "flags.txt"
    path.write_text(MEGATRON + "".join(f" --house-option-{index} 1" for index in range(12)))
    (note,) = messages(path)
    assert note.endswith("--house-option-7 and 4 more")
