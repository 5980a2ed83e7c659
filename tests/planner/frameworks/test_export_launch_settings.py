"""What an export needs in order to start, beside the plan's own choices."""

import os
import subprocess

import pytest

import planner

HYBRIDEP = {"moe_dispatcher": "hybridep", "ep": 32}


def exported(model="llama3-8b", to=None, **settings):
    return planner.export(model, to, **{"device": "h100", "gpus": 64, "tp": 1} | settings)


def value(args, flag):
    return args[args.index(flag) + 1]


@pytest.mark.parametrize("to", ["megatron", "megatron-bridge"])
@pytest.mark.parametrize(("device", "skips"), [("a100", True), ("a800", True), ("h100", False), ("b200", False)])
def test_tp_overlap_skips_multicast_where_there_is_none(to, device, skips):
    data = exported(to=to, device=device, tp=2, overlap_tp=True).data
    assert ("UB_SKIPMC" in data.get("env", data.get("env_vars"))) == skips


def test_fsdp_starts_sharded():
    assert "--init-model-with-meta-device" in exported(zero=3).data["args"]
    assert "--init-model-with-meta-device" not in exported(zero=1).data["args"]
    assert exported(to="megatron-bridge", zero=2).data["model"]["init_model_with_meta_device"] is True


@pytest.mark.parametrize(("tp", "rows"), [(1, 128256), (8, 129024)])
def test_the_vocabulary_has_the_size_that_was_priced(tp, rows):
    assert value(exported(tp=tp).data["args"], "--padded-vocab-size") == str(rows)


@pytest.mark.parametrize(("version", "loss"), [("0.19.2", "native"), ("0.20.1", "te"), ("0.21.0", "te")])
def test_the_loss_is_the_best_that_the_release_accepts(version, loss):
    written = exported(framework_version=version)
    assert value(written.data["args"], "--cross-entropy-fusion-impl") == loss
    assert f"megatron-core {version}" in written.text


def test_the_release_of_torchtitan_picks_the_format():
    assert "[parallelism]" in exported(framework="torchtitan", framework_version="0.2.2").text
    assert "--job.config_file job_" in exported(to="torchrun", framework="torchtitan", framework_version="0.2").text
    assert "def plan()" in exported(framework="torchtitan").text


@pytest.mark.parametrize(("device", "expected"), [("gb200", ["72", "1", "32"]), ("b200", ["8", "0", "8"])])
def test_hybridep_is_told_its_nvlink_domain(device, expected):
    env = exported("qwen3-235b-a22b", device=device, **HYBRIDEP).data["env"]
    names = ("NVLINK_DOMAIN_SIZE", "USE_MNNVL", "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN")
    assert [env[name] for name in names] == expected


@pytest.mark.parametrize(("gpus", "nodes"), [(256, 16), (288, 8), (32, 8)])
def test_a_slurm_segment_holds_whole_expert_groups(gpus, nodes):
    assert (
        f"#SBATCH --segment={nodes}\n"
        in exported("qwen3-235b-a22b", "slurm", device="gb200", gpus=gpus, **HYBRIDEP).text
    )
    assert "--segment" not in exported(to="slurm").text


@pytest.mark.parametrize(("own", "kept"), [(None, "expandable_segments:True"), ("max_split_size_mb:64",) * 2])
def test_the_allocator_is_set_unless_it_already_is(own, kept):
    env = {"PATH": os.environ["PATH"]} | ({"PYTORCH_CUDA_ALLOC_CONF": own} if own else {})
    script = exported().text + 'echo "$PYTORCH_CUDA_ALLOC_CONF"'
    assert subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True).stdout.strip() == kept


def test_each_kind_of_device_has_its_allocator():
    assert "PYTORCH_NPU_ALLOC_CONF" in exported(framework="mindspeed", device="910b").data["env"]
    assert "expandable_segments:True" in exported(to="torchrun", framework="torchtitan").text
    assert exported(cuda_graphs=True).data["env"]["NCCL_GRAPH_REGISTER"] == "0"


def test_deepspeed_frees_16_bit_gradients_and_names_the_trainers_flags():
    written = exported(framework="deepspeed", zero=1, global_batch=256, micro_batch=2)
    assert written.data["bf16"]["immediate_grad_update"] and not written.data["zero_optimization"]["overlap_comm"]
    assert "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --bf16" in " ".join(written.warnings)
    assert "DeepSpeedCPUAdam" in " ".join(exported(framework="deepspeed", zero=2, optimizer_offload=True).warnings)


def test_mindformers_splits_the_dataset_over_the_plans_dp():
    parallel = exported("qwen3-32b", framework="mindformers", device="910b", tp=8).data["parallel"]
    assert (parallel["full_batch"], parallel["dataset_strategy"]) == (False, [[8, 1]] * 4)


@pytest.mark.parametrize(("mode", "degree"), [("a2a", 4), ("all_gather", 1)])
def test_mindformers_gets_the_key_that_its_attention_reads_for_ulysses(mode, degree):
    config = exported("qwen3-32b", framework="mindformers", device="910b", cp=4, cp_mode=mode).data
    assert config["parallel_config"]["ulysses_degree_in_cp"] == degree


def test_tp_overlap_beside_fsdp_gets_a_warning():
    assert any("no gain from overlap_tp" in line for line in exported(tp=2, zero=3, overlap_tp=True).warnings)


@pytest.mark.parametrize(
    ("mode", "right", "wrong"), [("all_gather", "AllGatherKV", "Ulysses"), ("a2a", "Ulysses", "AllGatherKV")]
)
@pytest.mark.parametrize("model", ["llama3-8b", "gemma2-9b", "deepseek-v2-lite"])
def test_torchtitans_cp_kernel_is_that_of_the_mode(model, mode, right, wrong):
    recipe = exported(model, framework="torchtitan", cp=2, cp_mode=mode).text
    assert f"Attention: {right}" in recipe and wrong not in recipe
