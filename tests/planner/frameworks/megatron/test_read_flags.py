import json

import pytest

from planner.frameworks.megatron.read_arguments import from_arguments
from planner.frameworks.megatron.read_flags import arguments_of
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
        ("--attention-backend fused", "job.attention_kernel", "cudnn"),
        ("--attention-head-type multiquery", "model.kv_heads", 1),
        ("--deepspeed --zero-stage 0", "strategy.zero", 1),
        ("--deepspeed --zero-stage 0 --no-pipeline-parallel", "strategy.zero", 0),
        ("--deepspeed --num-experts 8", "job.moe_routing", "balanced"),
        ("", "job.dataloader_mask", True),
        ("--no-create-attention-mask-in-dataloader", "job.dataloader_mask", False),
        ("--use-fused-rmsnorm", "job.dataloader_mask", False),
        ("--cross-entropy-loss-fusion", "job.loss_kernel", "native"),
        ("--cross-entropy-loss-fusion --cross-entropy-fusion-impl te", "job.loss_kernel", "best"),
        ("--fp8-format hybrid", "job.fp8_recipe", "delayed"),
        ("--fp8-format hybrid", "job.fp8_param_gather", False),
        ("--fp8-format hybrid --fp8-param-gather", "job.fp8_param_gather", True),
        ("--fp4-format e2m1", "job.precision", "nvfp4"),
        ("--swiglu --no-bias-swiglu-fusion", "job.fused_activation", False),
        ("--use-precision-aware-optimizer", "job.master_weights", "remainders"),
        ("--use-precision-aware-optimizer --fp8-format e4m3 --fp8-recipe blockwise", "job.master_weights", "fp32"),
        ("--use-megatron-fsdp", "job.meta_device_init", False),
        ("--use-megatron-fsdp --init-model-with-meta-device", "job.meta_device_init", True),
        ("--use-megatron-fsdp --fsdp-double-buffer", "job.fsdp_double_buffer", True),
        ("--optimizer dist_muon", "job.optimizer", "muon"),
        ("--cuda-graph-impl local --cuda-graph-scope full_iteration", "job.cuda_graph_scope", "step"),
        ("--cpu-offloading-num-layers 6", "strategy.activation_offload_share", 0.25),
        ("--num-experts 8 --moe-router-enable-expert-bias", "model.moe.balancing", "bias"),
        ("--num-experts 8 --moe-router-num-groups 4 --moe-router-group-topk 2", "model.moe.top_groups", 2),
        ("--num-experts 8 --moe-router-pre-softmax", "model.numerics.router_normalized", False),
        ("--position-embedding-type rope", "model.numerics.rotary_base", 10000),
        ("--position-embedding-type rope --use-rope-scaling", "model.numerics.rotary_scaling.factor", 8),
        ("--position-embedding-type alibi", "model.numerics.unexpressed", ("alibi positions",)),
        (
            "--num-layers 22 --pipeline-model-parallel-size 4 --pp-partition-method 'type:transformer|embedding'",
            "strategy.layers_per_stage",
            (5, 6, 6, 5),
        ),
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
        ("--tensor-parallel-num-weight-shards 4", "less memory"),
        ("--use-megatron-fsdp --outer-dp-sharding-strategy optim", "less memory"),
        ("--no-rope-fusion", "slower"),
        ("--use-fused-rmsnorm --swap-attention", "--swap-attention"),
        ("--spec house.layers layer_spec", "builds the layers in Python"),
        ("--attention-backend flush", "--attention-backend flush"),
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


def test_the_experts_defaults_follow_the_release(flags):
    path = flags("--num-experts 8 --moe-permute-fusion")
    assert plan(path).notes == ()
    dispatcher, matmul = plan(path, framework_version="0.19.2").notes
    assert "allgather" in dispatcher
    assert "--moe-grouped-gemm" in matmul


def test_without_a_16_bit_flag_it_trains_in_fp32(flags):
    path = flags("", base=BASE.replace("--bf16", ""))
    assert (plan(path).job.precision, plan(path).job.attention) == ("fp32", "unfused")
    asked = plan(path, precision="bf16")
    assert (asked.job.attention, asked.notes) == ("flash", ())


def test_a_v100_has_no_fused_attention(flags):
    assert plan(flags("--fp16", base=BASE.replace("--bf16", "")), device="v100").job.attention == "unfused"


def test_sizes_without_a_whole_shape_change_the_model(flags):
    read = plan(
        flags("--num-layers 4 --num-experts 16 --seq-length 8 --micro-batch-size 1 --bf16", base=""),
        model="mixtral-8x7b",
    )
    assert (read.model.layers, read.model.moe.experts, read.model.hidden) == (4, 16, 4096)
    assert "layers 4 for 32, moe.experts 16 for 8" in read.notes[-1]


@pytest.mark.parametrize(
    ("command", "doubts"),
    [
        ("pretrain_bert.py", ("pretrain_bert.py",)),
        ("train.py", ("train.py",)),
        ("train.py --train-iters 10", None),
        ("pretrain_gpt.py", None),
    ],
)
def test_another_program_raises_a_doubt(tmp_path, command, doubts):
    (tmp_path / "run.sh").write_text(f"torchrun --nproc_per_node 8 {command} {BASE}")
    assert plan(tmp_path / "run.sh").doubts == doubts


def test_a_namespace_as_a_log_prints_it():
    printed = {"num_layers": "4", "hidden_size": "64", "num_attention_heads": "4", "padded_vocab_size": "128"}
    printed |= {"add_bias_linear": "False", "fp8": "None", "bf16": "True", "attention_backend": "AttnBackend.unfused"}
    printed |= {"recompute_granularity": "selective", "recompute_modules": "['moe_act', 'mlp']", "world_size": "8"}
    printed |= {"megatron_fsdp_main_params_dtype": "torch.float32", "mlp_chunks_for_training": "1", "rank": "0"}
    reading = from_arguments(printed | {"exp_avg_dtype": "torch.bfloat16", "exp_avg_sq_dtype": "torch.bfloat16"}, str)
    assert reading.notes == []  # what is not modelled stands at its default
    values = reading.values
    assert (values["model"]["mlp_bias"], values["strategy"]["recompute_modules"]) == (False, ["mlp", "moe_act"])
    assert [values["job"][key] for key in ("precision", "attention", "optimizer_dtype")] == ["bf16", "unfused", "bf16"]


def test_arguments_by_name_at_top_level(tmp_path, flags):
    (tmp_path / "dump.json").write_text(json.dumps(arguments_of(BASE.split()) | {"tensor_model_parallel_size": 1}))
    assert plan(tmp_path / "dump.json") == plan(flags(""))


def test_a_map_of_flags(tmp_path, flags):
    words = BASE.split()
    (tmp_path / "test.yaml").write_text(
        json.dumps({"MODEL_ARGS": dict(zip(words[::2], [*words[1::2], True], strict=True))})
    )
    assert plan(tmp_path / "test.yaml") == plan(flags(""))
