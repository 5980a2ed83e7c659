"""AutoTP and AutoEP split what the plan prices as split. tests/heavy/test_exports_train.py runs them."""

import json

import pytest

import planner

JOB = {"framework": "deepspeed", "device": "h100", "gpus": 8, "seq_len": 1024, "global_batch": 8, "zero": 2, "tp": 1}
SPLIT = JOB | {"tp": 2, "sequence_parallel": False}


@pytest.mark.parametrize(("model", "is_tied"), [("llama3-8b", False), ("llama3.2-1b", True)])
def test_tp_splits_the_vocabulary_at_both_ends(model, is_tied):
    section = planner.export(model, **SPLIT).data["tensor_parallel"]
    assert section["vocab_parallel_lm_head"]
    assert section.get("vocab_parallel_embedding", False) != is_tied


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"fused_cross_entropy": False}, None),
        ({"fused_cross_entropy": True}, "liger"),
        ({"fused_cross_entropy": True, "loss_kernel": "linear"}, "fused_linear"),
    ],
)
def test_tp_gets_the_plans_loss(settings, backend):
    section = planner.export("llama3-8b", **SPLIT | settings).data["tensor_parallel"]
    assert section.get("vocab_parallel_ce_backend") == backend


@pytest.mark.parametrize("splits_head", [False, True])
def test_a_users_config_that_gathers_the_logits_gets_a_warning(cli, tmp_path, splits_head):
    section = {"autotp_size": 2, "vocab_parallel_lm_head": splits_head}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "tensor_parallel": section}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    done = cli("estimate", "llama3-8b", tmp_path / "ds.json", "--device", "h100", "--gpus", 8, "--seq-len", 512)
    assert done.status == 0
    assert ("splits the logits only of a tied head" in done.err) != splits_head


@pytest.mark.parametrize(
    ("model", "preset"),
    [
        ("mixtral-8x7b", None),
        ("qwen3-30b-a3b", None),
        ("glm-4.5", "deepseek_v3"),
        ("kimi-k2", "deepseek_v3"),
        ("qwen3-next-80b-a3b", "qwen3_5_moe"),
    ],
)
def test_ep_names_the_family_where_deepspeed_cannot_tell(model, preset):
    assert planner.export(model, **JOB, ep=8).data["expert_parallel"].get("preset_model") == preset


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ("gpt-oss-20b", {"ep": 4}, "AutoEP splits only"),
        ("qwen3-30b-a3b", {"ep": 4, "device": "a100", "moe_dispatcher": "deepep"}, "DeepEP 2"),
        ("gemma2-9b", SPLIT | {"fused_cross_entropy": True, "loss_kernel": "linear"}, "cannot cap the logits"),
    ],
)
def test_what_deepspeed_would_not_split_is_refused(model, settings, reason):
    with pytest.raises(planner.InputError, match=reason):
        planner.export(model, **JOB | settings)


def test_apply_says_that_tp_splits_the_logits(cli, tmp_path):
    config, plan = tmp_path / "ds.json", tmp_path / "plan.yaml"
    config.write_text(json.dumps({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}))
    cli("estimate", "llama3-8b", config, "--device", "h100", "--gpus", 8, "--seq-len", 512, "--tp", 2, "-o", plan)
    done = cli("apply", plan, config)
    assert "vocab_parallel_lm_head" in done.out
    assert "the model's own loss" in done.err
