import json

import pytest

from planner.frameworks.megatron.read_arguments import from_arguments
from planner.inputs.loading import complete, gather, read_model
from simulator.errors import InputError
from simulator.layers.counts import stored_parameters

BASE = "--num-layers 24 --hidden-size 768 --num-attention-heads 12 --vocab-size 50257 --max-position-embeddings 1024 "
BASE += "--seq-length 1024 --micro-batch-size 2 --bf16\n"


@pytest.fixture
def flags(tmp_path):
    def write(text, base=BASE):
        (tmp_path / "run.args").write_text(base + text)
        return tmp_path / "run.args"

    return write


def plan(path, **overrides):
    return complete(gather(path, {"device": "h100", "gpus": 16, **overrides}))


def test_absent_flags_take_megatrons_defaults(flags):
    read = plan(flags("--num-layers 12"))
    assert stored_parameters(read.model) == 124_439_808  # GPT-2's published count: tied, biased, learned positions
    s, job = read.strategy, read.job
    assert (read.model.dropout, s.zero, s.overlap_dp, s.sequence_parallel) == (True, 0, False, False)
    assert (job.global_batch, job.fused_cross_entropy, job.grad_dtype, read.notes) == (32, False, "fp32", ())


PP4 = "--pipeline-model-parallel-size 4 "


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("--swiglu", "model.ffn_hidden", 2048),
        ("--num-query-groups 4", "model.kv_heads", 12),
        ("--num-query-groups=4 --group-query-attention  # grouped", "model.kv_heads", 4),
        ("--disable-bias-linear --add-qkv-bias", "model.qkv_bias", True),
        ("--use-rotary-position-embeddings", "model.learned_positions", 0),
        ("--padded-vocab-size 50304", "model.vocab", 50257),
        ("--padded-vocab-size 65536", "model.vocab", 65536),
        ("--num-experts 8 --moe-layer-freq 2", "model.layer_pattern", ("attention+moe", "attention+mlp")),
        ("--num-experts 8 --moe-layer-freq ([0]*3+[1]*21)", "model.moe.dense_layers", 3),
        ("--window-size 127,0 --window-attn-skip-freq 2", "model.layer_pattern", ("window+mlp", "attention+mlp")),
        ("--num-experts 8 --tensor-model-parallel-size 2", "strategy.etp", 2),
        ("--tensor-model-parallel-size 2", "strategy.etp", 1),
        ("--num-experts 8 --tensor-model-parallel-size 2 --moe-tp-extend-ep", "strategy.ep", 2),
        (PP4 + "--num-layers-per-virtual-pipeline-stage 2", "strategy.vpp", 3),
        (PP4 + "--decoder-first-pipeline-num-layers 3", "strategy.layers_per_stage", (3, 7, 7, 7)),
        (
            PP4 + "--num-layers 22 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
            "strategy.layers_per_stage",
            (5, 6, 6, 5),
        ),
        (
            PP4 + "--num-layers 32 --pipeline-model-parallel-layout 'Et*3|(t*5|)*2(t*4|)*4t*3L'",
            "strategy.layers_per_stage",
            (3, 5, 5, 4, 4, 4, 4, 3),
        ),
        (
            "--pipeline-model-parallel-size 2 --pipeline-num-transformer-layers [[4,8],[7,5]]",
            "strategy.layers_per_stage",
            (4, 7, 8, 5),
        ),
        (PP4 + "--schedules-method dualpipev", "strategy.stages", 8),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 6 --recompute-granularity full "
            "--recompute-method block --recompute-num-layers 5 --enable-recompute-layers-per-pp-rank",
            "strategy.recompute_layers",
            (3, 3, 2, 2),
        ),
        (
            "--recompute-granularity full --recompute-method uniform --recompute-modules mlp",
            "strategy.recompute_modules",
            (),
        ),
        ("--recompute-activations", "strategy.recompute_modules", ("core_attn",)),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", "strategy.zero", 2),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", "strategy.zero_group", 8),
        ("--context-parallel-size 2 --use-fused-swiglu", "strategy.cp_mode", "ring"),
        ("--step-batch-size-schedule '0:64 1B:128'", "job.global_batch", 128),
        ("--global-batch-size 4e3", "job.global_batch", 4000),
        ("--transformer-impl local", "job.attention", "unfused"),
    ],
)
def test_flags(flags, text, key, value):
    found = plan(flags(text))
    for step in key.split("."):
        found = getattr(found, step)
    assert found == value


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("--distribute-saved-activations", "--distribute-saved-activations"),
        ("--optimizer lion", "Adam"),
        ("--num-query-groups 4", "--group-query-attention"),
        ("--recompute-granularity selective --recompute-modules core_attn gdn", "gdn"),
        ("--rampup-batch-size 16 16 1000", "final size"),
    ],
)
def test_what_is_not_modelled_is_noted(flags, text, word):
    (note,) = plan(flags(text)).notes
    assert word in note


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--hidden-size 0", "--hidden-size: should be from 1"),
        ("--seq-length many", "--seq-length: expected a whole number"),
        ("--tensor-model-parallel-size", "--tensor-model-parallel-size: expected a whole number"),
        ("--num-layers 1e9", "--num-layers: should be from 1 to 4096"),
        ("--num-experts 8 --moe-layer-freq [1]*99999999999", "--moe-layer-freq"),
        ("--pipeline-model-parallel-layout E(t*4000)*4000L", "limit"),
        (PP4 + "--num-layer-list 5,5,5,5", "holds 20 layers, but the model has 24"),
        ("--seq-length $SEQ", r"--seq-length comes from \$SEQ\): give --seq-len"),
    ],
)
def test_bad_flags_are_named(flags, text, message):
    with pytest.raises(InputError, match=message):
        plan(flags(text))


def test_a_split_that_does_not_work_out_blocks_only_an_estimate(flags):
    reading = gather(
        flags(PP4 + "--num-layers-per-virtual-pipeline-stage 5 --global-batch-size 8"), {"device": "a100", "gpus": 8}
    )
    assert read_model(reading).layers == 24
    baseline = complete(reading, needs_strategy=False)
    assert (baseline.strategy, baseline.job.global_batch) == (None, 8)
    assert "does not divide the 24 layers" in baseline.notes[-1]


def test_flags_without_a_shape_take_the_models_layers(flags):
    path = flags(PP4 + "--decoder-last-pipeline-num-layers 5 --seq-length 8 --micro-batch-size 1", base="")
    assert plan(path, model="llama3-8b").strategy.layers_per_stage == (9, 9, 9, 5)


def test_a_namespace_as_a_log_prints_it():
    printed = {"num_layers": "4", "hidden_size": "64", "num_attention_heads": "4", "padded_vocab_size": "128"}
    printed |= {"add_bias_linear": "False", "fp8": "None", "bf16": "True", "attention_backend": "AttnBackend.unfused"}
    printed |= {"recompute_granularity": "selective", "recompute_modules": "['moe_act', 'mlp']", "world_size": "8"}
    values = from_arguments(printed | {"exp_avg_dtype": "torch.bfloat16"}).values
    assert (values["model"]["mlp_bias"], values["strategy"]["recompute_modules"]) == (False, ["mlp", "moe_act"])
    assert [values["job"][key] for key in ("precision", "attention", "optimizer_dtype")] == ["bf16", "unfused", "bf16"]


def test_a_map_of_flags(tmp_path, flags):
    words = BASE.split()
    (tmp_path / "test.yaml").write_text(
        json.dumps({"MODEL_ARGS": dict(zip(words[::2], [*words[1::2], True], strict=True))})
    )
    assert plan(tmp_path / "test.yaml") == plan(flags(""))
