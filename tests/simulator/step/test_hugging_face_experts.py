"""Hugging Face's routed experts under LoRA, FSDP2 and ZeRO-3, against closed forms and dry runs."""

import pytest

import planner

GIB = 2**30
QWEN = "qwen3-30b-a3b"
QWEN_EXPERTS = 128 * 3 * 2048 * 768  # weights in a layer
MIXTRAL_EXPERT = 3 * 4096 * 14336
LORA = {"lora_rank": 16}
DROPPING = LORA | {"lora_dropout": 0.05}
FP16 = {"precision": "fp16", "grad_dtype": "fp32"}
ZERO = {"framework": "transformers-deepspeed", "grad_dtype": "bf16"}


def estimate(preset, layers, **settings):
    model = planner.load(preset, device="h200").model.replace(layers=layers)
    given = {"framework": "transformers", "device": "h200", "gpus": 8, "seq_len": 4096, "zero": 3} | settings
    given = {"fused_cross_entropy": False, "recompute_layers": 0, "global_batch": given["gpus"]} | given
    return planner.estimate({"model": model.to_dict()}, **given)


def rank(*args, **settings):
    return estimate(*args, **settings).predicted.memory_by_rank[0]


@pytest.mark.parametrize(
    ("preset", "layers", "settings", "traced_gib"),
    [
        (QWEN, 4, LORA, 17.9),
        (QWEN, 4, ZERO | {"gpus": 16, "seq_len": 8192, "global_batch": 32}, 29.7),
        ("mixtral-8x7b", 6, LORA | {"gpus": 32, "zero": 2, "trainer": "llama-factory"}, 92.2),
        ("gpt-oss-20b", 6, ZERO | DROPPING | {"gpus": 32, "zero": 1, "micro_batch": 2, "global_batch": 128}, 41.9),
        ("mixtral-8x7b", 6, ZERO | FP16 | {"zero": 2, "seq_len": 2048, "recompute_layers": "all"}, 40.4),
    ],
    ids=["adapted stacks", "stacks that ZeRO-3 cannot free", "padded stacks", "a clamped activation", "the norm"],
)
def test_allocated_memory_of_dry_runs(preset, layers, settings, traced_gib):
    assert rank(preset, layers, **settings).allocated_gib == pytest.approx(traced_gib, rel=0.03)


@pytest.mark.parametrize(
    ("version", "adapter_weights"),
    [("5.27.1", 128 * (32 * (2048 + 1536) + 16 * (768 + 2048))), ("4.57.6", 128 * 3 * 16 * (2048 + 768))],
)
def test_each_expert_gets_adapters(version, adapter_weights):
    """In a stack, the gate and the up-projection share one of twice the rank."""
    settings = LORA | {"zero": 0, "framework_version": version}
    added_gib = (
        rank(QWEN, 1, **settings).optimizer_gib - rank(QWEN, 1, lora_targets="q,k,v,o", **settings).optimizer_gib
    )
    assert GIB * added_gib == pytest.approx(8 * adapter_weights, rel=0.001)


def test_a_tool_that_lists_the_linear_modules_finds_no_stack():
    listed = rank(QWEN, 2, trainer="axolotl", **LORA)
    assert listed == rank(QWEN, 2, trainer="axolotl", lora_targets="q,k,v,o", **LORA)
    named = rank(QWEN, 2, trainer="axolotl", lora_targets="q,k,v,o,gate,up,down", **LORA)
    assert named.optimizer_gib > listed.optimizer_gib


def test_zero_3_frees_the_stacks_of_a_recomputed_layer():
    def layer_bytes(**settings):
        short, long = (rank(QWEN, layers, seq_len=128, **ZERO, **settings) for layers in (4, 5))
        return GIB * (long.activations_gib - short.activations_gib)

    assert layer_bytes(global_batch=16, recompute_layers="all") < 0.01 * QWEN_EXPERTS


@pytest.mark.parametrize(("gpus", "experts_on_a_rank"), [(4, 2), (8, 1), (32, 1)])
def test_fsdp_gives_no_rank_a_part_of_an_expert(gpus, experts_on_a_rank):
    added_gib = rank("mixtral-8x7b", 2, gpus=gpus).weights_gib - rank("mixtral-8x7b", 1, gpus=gpus).weights_gib
    assert GIB * added_gib == pytest.approx(4 * experts_on_a_rank * MIXTRAL_EXPERT, rel=0.04)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"lora_dropout": 0.05}, "no dropout"), ({"lora_targets": "q,up"}, "both or neither")]
)
def test_what_peft_refuses_is_an_objection(settings, reason):
    (objection,) = estimate(QWEN, 2, **LORA, **settings).objections
    assert reason in objection
    assert not estimate(QWEN, 2, framework_version="4.57.6", **LORA, **settings).objections


@pytest.mark.parametrize(("gpus", "is_said"), [(8, False), (16, True)])
def test_the_output_names_the_limit_of_fsdp(cli, gpus, is_said):
    layout = ("--gpus", gpus, "--zero", 3)
    result = cli("estimate", "mixtral-8x7b", "--framework", "transformers", "--device", "h100", *layout)
    assert ("FSDP spreads 8 experts over at most 8 GPUs" in result.out) == is_said


@pytest.mark.parametrize(("device", "layers", "gpus"), [("gb200", 32, 32), ("h100", 8, 16)])
def test_a_search_finds_the_best_size_of_hybrid_sharding(device, layers, gpus):
    model = {"model": planner.load("mixtral-8x7b", device=device).model.replace(layers=layers).to_dict()}
    job = {"framework": "transformers", "device": device, "gpus": gpus, "global_batch": 2 * gpus, "cp": 1}
    found = planner.search(model, **job).plan
    each = planner.search(model, **job, zero_group=[size for size in (2, 4, 8, 16, 32) if size <= gpus]).plan
    assert found.predicted.step_time_s <= 1.011 * each.predicted.step_time_s
