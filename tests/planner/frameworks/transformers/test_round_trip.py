"""Every key that decides cost survives an export to a script, and reading that script back."""

import pytest

import planner
from simulator.errors import InputError

BASE = {"device": "h100", "gpus": 16, "seq_len": 4096, "global_batch": 64, "framework": "transformers", "zero": 3}
ZERO = {"framework": "transformers-deepspeed"}
PURE = {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}
OFFLOAD = {"optimizer_offload": True, "weight_offload": True}
LINEAR = {"fused_cross_entropy": True, "loss_kernel": "linear"}
VARIANTS = [
    {},
    {"zero": 0},
    {"zero": 2, "micro_batch": 2},
    {"zero_group": 8},
    {"cp": 4, "cp_mode": "all_gather", "zero_group": 8},
    {"recompute_layers": "all", "activation_offload": True},
    {"sync_each_batch": False, "fused_optimizer": False, "compile": True},
    {"precision": "fp16", "attention": "unfused"},
    {"attention_kernel": "flash3", "packing": True},
    {"optimizer": "adam8bit"},
    {"fused_kernels": True, **LINEAR},
    {"lora_rank": 8, "lora_targets": "q,up", "lora_dropout": 0.1, "base_weights": "nf4"},
    {"lora_rank": 8, "base_weights": "fp32"},
    {"lora_rank": 8, "base_weights": "int8", "zero": 0},
    OFFLOAD,
    PURE,
    PURE | {"zero": 0},
    ZERO | {"zero": 1, "grad_dtype": "fp32"},
    ZERO | {"zero": 2, "overlap_dp": False},
    ZERO | {"cp": 2, "cp_mode": "a2a"},
    ZERO | OFFLOAD,
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_script_reads_back_as_its_plan(tmp_path, variant):
    plan = planner.load("llama3-8b", **BASE | variant)
    script = tmp_path / "train.sh"
    script.write_text(planner.export(plan, "torchrun").text)
    back = planner.load(script, model="llama3-8b", device="h100", arg=["train.py"])
    unsaid = {"epochs", "expandable_segments", *(["sync_each_batch"] if variant.get("zero") == 0 else [])}
    unsaid |= {"sync_each_batch"} if "framework" in variant else set()
    assert back.job.model_dump(exclude=unsaid) == plan.job.model_dump(exclude=unsaid)
    assert (back.framework, back.strategy) == (plan.framework, plan.strategy)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_accelerates_config_reads_back_with_its_sharding(tmp_path, cli, variant):
    plan = planner.load("llama3-8b", **BASE | variant)
    plan.save(tmp_path / "plan.yaml")
    assert cli("export", tmp_path / "plan.yaml", "--to", "accelerate", "-o", tmp_path / "acc.yaml").status == 0
    back = planner.load(tmp_path / "acc.yaml", model="llama3-8b", device="h100")
    sharding = {"zero", "zero_group", "cp", "cp_mode", "dp", "overlap_dp"}
    assert back.strategy.model_dump(include=sharding) == plan.strategy.model_dump(include=sharding)
    assert (back.framework, back.job.weight_offload, back.notes) == (plan.framework, plan.job.weight_offload, ())


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ({"zero": 1}, "no zero 1"),
        ({"optimizer_offload": True}, "together"),
        ({"zero": 0, "cp": 2, "cp_mode": "all_gather"}, "CP needs FSDP"),
        ({"cp": 2, "cp_mode": "all_gather", "trainer": "llama-factory"}, "no context parallelism"),
        ({"objective": "dpo", "micro_batch": 1}, "must be even"),
        ({"base_weights": "nf4"}, "need lora_rank"),
        ({"optimizer_dtype": "bf16"}, "the weights' type"),
        ({"cross_entropy_chunks": 4}, "--loss-kernel linear"),
        (LINEAR, "Liger's layers and its linear loss together"),
        ({"fused_kernels": True}, "Liger's layers and its linear loss together"),
        ({"gpus": 12, "global_batch": 12}, "do not fill nodes"),
        (ZERO | PURE, "ZeRO keeps fp32 master weights"),
    ],
)
def test_what_the_trainer_cannot_do_is_refused(variant, reason):
    with pytest.raises(InputError, match=reason):
        planner.export("llama3-8b", "accelerate", **BASE | variant)


@pytest.mark.parametrize(
    ("model", "settings", "is_left_out"),
    [
        ("llama3-8b", {"zero": 3, "lora_rank": 8}, True),
        ("llama3-8b", {"zero": 3}, False),  # a head that is trained needs FSDP to sum its gradients
        ("llama3-8b", {"zero": 0, "lora_rank": 8}, False),
        ("llama3.2-1b", {"zero": 3, "lora_rank": 8}, False),  # tied
    ],
)
def test_a_frozen_head_stays_out_of_fsdp_for_ligers_loss(model, settings, is_left_out):
    written = planner.export(model, "accelerate", fused_kernels=True, **BASE | LINEAR | settings)
    assert ("FSDP_IGNORED_MODULES" in written.data["env"]) == is_left_out


@pytest.mark.parametrize(
    ("preset", "targets", "modules"),
    [
        ("deepseek-v2-lite", "q,k,v,o,gate,up,down", "all-linear"),  # its attention has no k_proj or v_proj
        ("mixtral-8x7b", "q,down", "q_proj down_proj w2"),
        ("llama3-8b", "q,down", "q_proj down_proj"),
    ],
)
def test_adapters_are_named_so_that_peft_finds_them(preset, targets, modules):
    settings = {"framework": "transformers", "device": "h200", "gpus": 8, "zero": 3, "lora_rank": 8}
    plan = planner.estimate(preset, lora_targets=targets, **settings)
    assert f"--lora_target_modules {modules} --" in " ".join(
        planner.export(plan, "accelerate").text.replace("#", " ").split()
    )


@pytest.mark.parametrize(("preset", "leaves"), [("glm-4.5", {"name_suffixes": ["mlp"]}), ("llama3-8b", None)])
def test_zero_3_fetches_expert_blocks_whole(preset, leaves):
    written = planner.export(preset, "accelerate", **BASE | ZERO)
    assert written.data["deepspeed"]["zero_optimization"].get("leaf_module") == leaves
