"""Programs that wrap Megatron have their own defaults, and nanotron has its own split."""

import shutil
from pathlib import Path

import pytest

import planner
from simulator.errors import InputError

CONFIGS = Path(__file__).parent / "configs"
SWIFT = "NPROC_PER_NODE=8 megatron sft --max_length 2048 --packing true "
SLIME = """ray job submit --address=head -- python3 train.py --actor-num-nodes 2 --actor-num-gpus-per-node 4
--hf-checkpoint /models/Qwen3-8B --tensor-model-parallel-size 2 --context-parallel-size 2 --rollout-batch-size 32
--n-samples-per-prompt 8 --sglang-mem-fraction-static 0.7 """.replace("\n", " ")


@pytest.fixture
def script(tmp_path):
    def load(text, **overrides):
        (tmp_path / "run.sh").write_text(text)
        return planner.load(tmp_path / "run.sh", device="h100", **overrides)

    return load


def test_swifts_defaults(script):
    """As in MegatronArguments of ms-swift 4.6.0."""
    plan = script(SWIFT + "--model deepseek-ai/DeepSeek-V3-Base --tensor_model_parallel_size 2")
    s, job = plan.strategy, plan.job
    assert (s.zero, s.etp, s.micro_batch, s.recompute_modules) == (1, 1, 1, ("core_attn",))
    assert (job.global_batch, job.precision, job.loss_kernel, job.lora_rank) == (16, "bf16", "native", 0)
    assert (plan.model.layers, plan.model.mtp_layers, job.dataloader_mask) == (61, 0, False)


@pytest.mark.parametrize(
    ("flags", "rank", "targets"),
    [
        ("--tuner_type lora", 8, "q k v o gate up down"),
        ("--train_type lora --lora_rank 4 --target_modules linear_qkv linear_fc2", 4, "q k v down"),
        ("--tuner_type full --lora_rank 4", 0, "q k v o gate up down"),
    ],
)
def test_swifts_adapters(script, flags, rank, targets):
    job = script(SWIFT + flags, model="qwen3-8b").job
    assert (job.lora_rank, job.lora_targets) == (rank, tuple(targets.split()))


def test_swifts_yaml_has_its_defaults_too(tmp_path):
    (tmp_path / "sft.yaml").write_text("{model: qwen3-8b, tuner_type: lora, micro_batch_size: 2, max_length: 512}")
    plan = planner.load(tmp_path / "sft.yaml", device="h100", gpus=8)
    assert (plan.framework, plan.strategy.zero, plan.job.lora_rank) == ("megatron", 1, 8)


def test_a_model_that_is_only_named_must_be_given(script):
    with pytest.raises(InputError, match=r"only names /models/house-7b.*give --model"):
        script(SWIFT + "--model /models/house-7b")


def test_slime_packs_micro_batches_and_shards_the_optimizer(script):
    plan = script(SLIME + "--use-dynamic-batch-size --max-tokens-per-gpu 4608")
    assert (plan.model.name, plan.cluster.gpus, plan.cluster.gpus_per_node) == ("qwen3-8b", 8, 4)
    assert (plan.job.seq_len, plan.job.global_batch, plan.job.precision) == (2 * 4608, 32 * 8, "bf16")
    assert (plan.strategy.zero, plan.doubts) == (1, None)
    assert any("without generation" in note for note in plan.notes)


def test_flagscale():
    plan = planner.load(CONFIGS / "flagscale.yaml", device="h100", gpus=8)
    s = plan.strategy
    assert (s.tp, s.pp, s.zero, s.recompute_layers, plan.job.precision) == (2, 2, 1, 2, "bf16")
    assert (plan.model.vocab, plan.model.mlp_bias, plan.notes) == (32000, False, ())


def test_flagscales_experiment_names_its_training_config(tmp_path):
    (tmp_path / "train").mkdir()
    shutil.copy(CONFIGS / "flagscale.yaml", tmp_path / "train/small.yaml")
    (tmp_path / "train.yaml").write_text(
        "defaults: [_self_, {train: small}]\naction: run\ntrain: {system: {tensor_model_parallel_size: 4}}\n"
        "experiment: {exp_name: a, task: {type: train, backend: megatron}, runner: {nnodes: 2, nproc_per_node: 8}}"
    )
    plan = planner.load(tmp_path / "train.yaml", device="h100")
    assert (plan.cluster.gpus, plan.strategy.tp, plan.strategy.pp, plan.notes) == (16, 4, 2, ())


def test_primus_overrides_the_model_that_it_names():
    plan = planner.load(CONFIGS / "primus.yaml", device="mi300x", gpus=8)
    assert (plan.model.hidden, plan.model.layers, plan.strategy.tp, plan.strategy.zero) == (4096, 8, 2, 1)
    assert "layers 8 for 32" in plan.notes[-1]


def test_nanotron():
    plan = planner.load(CONFIGS / "nanotron.yaml", device="h100")
    s = plan.strategy
    assert (plan.framework, plan.cluster.gpus, plan.job.global_batch) == ("nanotron", 16, 4 * 3 * 4)
    assert (s.tp, s.pp, s.dp, s.zero, s.sequence_parallel, plan.notes) == (2, 2, 4, 1, True, ())
    # A layer costs 16 x 1024^2 and the head 64 x 1024^2, so half of the whole is 8 layers. The 9th passes it.
    assert s.layers_per_stage == (9, 3)
    assert (plan.model.kv_heads, plan.model.numerics.rotary_base) == (4, 50000)
