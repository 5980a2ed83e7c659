"""What megatron-core 0.21 keeps under CUDA graphs, offloading, a clamp and gathered CP, from its source."""

import pytest
from pytest import approx

import planner

GIB = 2**30
QWEN = {"model": "qwen3-30b-a3b", "ep": 8}


def rank(model="llama3-8b", **settings):
    given = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 32, "tp": 1} | settings
    return planner.estimate(model, **given).predicted.memory_by_rank[0]


def graph_bytes(**settings):
    return GIB * (rank(**settings, cuda_graphs=True).activations_gib - rank(**settings).activations_gib)


@pytest.mark.parametrize(("tp", "cp", "micro_batch"), [(1, 1, 1), (8, 1, 2), (2, 4, 1)])
def test_each_layers_graph_has_a_mask_that_only_cp_splits(tp, cp, micro_batch):
    mask_bytes = micro_batch * (32768 // cp) * 32768
    hidden_bytes = 2 * micro_batch * 32768 * 4096 / (tp * cp)
    held_bytes = graph_bytes(seq_len=32768, tp=tp, cp=cp, micro_batch=micro_batch)
    assert held_bytes == approx(32 * (mask_bytes + 2 * hidden_bytes))


def test_a_graph_of_the_step_has_no_mask():
    assert graph_bytes(seq_len=32768, cuda_graph_scope="step") == 0


def test_a_search_on_long_sequences_does_without_graphs():
    plan = planner.search("llama3.1-8b", device="h100", gpus=32, seq_len=131072, global_batch=32).plan
    assert not plan.job.cuda_graphs


def test_the_plain_dispatchers_graph_hands_on_a_copy_for_each_expert():
    more_bytes = graph_bytes(**QWEN) - graph_bytes(**QWEN, moe_dispatcher="deepep")
    assert more_bytes == approx(48 * 8 * 2 * 4096 * 2048)


def test_under_a_fused_dispatchers_graph_the_norm_before_the_experts_is_not_recomputed():
    fused = QWEN | {"moe_dispatcher": "deepep", "cuda_graphs": True}
    assert rank(**fused, recompute_modules="layernorm").activations_gib == approx(rank(**fused).activations_gib)


def test_the_optimizer_cannot_use_the_graphs_pool():
    """With 16-bit gradients the step makes an fp32 copy of its shard of them."""
    settings = {"gpus": 4, "grad_dtype": "bf16", "cuda_graphs": True}
    graphed = rank(**settings)
    state_gib = graphed.weights_gib + graphed.gradients_gib + graphed.optimizer_gib
    layers_gib = 32 * 2 * 4096 * (5 * 4096 + 6144 + 3 * 14336) / GIB  # the tensors of Korthikanti et al. 2022
    assert graphed.allocated_gib > state_gib + layers_gib + 4 * 8.03e9 / 4 / GIB


def test_offloading_leaves_the_routed_experts_activations():
    routed_bytes = 2 * 4096 * 8 * (2048 + 3 * 768)  # the rows' input, the gate, the up-projection and their product
    assert GIB * rank(**QWEN, activation_offload=True).activations_gib > 48 * routed_bytes


def test_offloading_leaves_attention_under_cp():
    settings = {"activation_offload": True, "grad_dtype": "fp32", "zero": 3, "micro_batch": 1}
    more_gib = (
        rank(**settings, cp=8, seq_len=8 * 16384).activations_gib - rank(**settings, seq_len=16384).activations_gib
    )
    assert GIB * more_gib == approx(32 * 2 * 16384 * (2 * 4096 + 2 * 1024), rel=0.01)


def test_a_clamped_activation_keeps_its_input_twice_unless_it_is_recomputed():
    clamped = planner.load("gpt-oss-20b", device="h100").model
    plain = clamped.replace(numerics=clamped.numerics.replace(activation="silu"))

    def more_bytes(**settings):
        with_clamp, without = (rank({"model": model.to_dict()}, ep=8, **settings) for model in (clamped, plain))
        return GIB * (with_clamp.activations_gib - without.activations_gib)

    assert more_bytes() == approx(24 * 2 * 4096 * 4 * 2 * 2880)
    assert more_bytes(recompute_modules="moe_act") == approx(0, abs=1)


def test_gathered_cp_keeps_attentions_output_twice():
    settings = {"cp": 4, "seq_len": 16384}
    more_gib = rank(**settings, cp_mode="all_gather").activations_gib - rank(**settings).activations_gib
    assert GIB * more_gib == approx(32 * 2 * 4096 * 4096)


def test_flash_attention_keeps_a_second_output_of_several_sequences():
    """Megatron-LM's golden values for gpt3_7b_tp4_pp1_memory_speed: 54.19 GiB on an A100, and 53.22 on an H100."""
    settings = {"tp": 4, "seq_len": 8192, "micro_batch": 2, "sequence_parallel": False}
    on_h100 = rank(**settings).allocated_gib
    assert rank(**settings, device="a100").allocated_gib - on_h100 == approx(54.19 - 53.22, abs=0.05)
    assert rank(**settings, device="a100", attention_kernel="cudnn").allocated_gib == approx(on_h100)
    assert rank(device="a100").allocated_gib == approx(rank().allocated_gib)


def test_megatron_fsdp_keeps_whole_main_weights_beside_16_bit_moments():
    assert GIB * rank(zero=3, optimizer_dtype="bf16").optimizer_gib == approx((4 + 2 + 2) * 8.03e9 / 8, rel=1e-3)
    assert GIB * rank(zero=1, optimizer_dtype="bf16").optimizer_gib == approx((2 + 2 + 2) * 8.03e9 / 8, rel=1e-3)


def test_ep_overlap_keeps_the_shared_experts_output():
    settings = {"model": "deepseek-v2-lite", "ep": 8}
    more_gib = rank(**settings, overlap_ep=True).activations_gib - rank(**settings).activations_gib
    assert GIB * more_gib == approx(26 * 2 * 4096 * 2048)


@pytest.mark.parametrize(
    ("settings", "freed_width"),
    [
        ({}, 192 + 192 + 128),
        ({"cp": 2}, 192),
        ({"cp": 2, "cp_mode": "a2a"}, 0),
        ({"document_tokens": 1024}, 192 + 192),
    ],
)
def test_recomputing_the_up_projections_frees_only_what_attention_did_not_copy(settings, freed_width):
    settings = {"model": "deepseek-v2-lite", "seq_len": 4096 * settings.get("cp", 1), **settings}
    freed_gib = rank(**settings).activations_gib - rank(**settings, recompute_modules="mla_up_proj").activations_gib
    assert GIB * freed_gib == approx(27 * 2 * 4096 * 16 * freed_width, abs=1)


def test_packed_latent_attention_pads_its_values_and_output_and_trims_a_copy():
    more_gib = rank("deepseek-v2-lite", document_tokens=1024).activations_gib - rank("deepseek-v2-lite").activations_gib
    assert GIB * more_gib == approx(27 * 2 * 4096 * 16 * (64 + 64 + 128))


def test_tp_overlap_takes_twelve_whole_hidden_states_outside_the_allocator():
    apart, beside = (rank(tp=8, seq_len=32768, overlap_tp=overlap) for overlap in (False, True))
    assert beside.allocated_gib == apart.allocated_gib
    assert GIB * (beside.needed_gib - apart.needed_gib) == approx(12 * 2 * 32768 * 4096)


@pytest.mark.parametrize(
    ("settings", "gathers"),
    [
        ({}, True),
        ({"zero": 0}, False),
        ({"optimizer_offload": True}, False),
        ({"optimizer": "muon"}, False),
        ({"optimizer": "muon", "fp8_recipe": "blockwise"}, True),
    ],
)
def test_16_bit_weights_are_spared_only_where_the_export_gathers_fp8(settings, gathers):
    job = {"device": "h100", "gpus": 8, "tp": 1, "precision": "fp8", **settings}
    assert ("--fp8-param-gather" in planner.export("llama3-8b", **job).data["args"]) == gathers
    matrices = 0 if gathers else 6.98e9  # each as a weight and its transpose in fp8, beside the 16-bit one
    assert GIB * rank(**job).weights_gib == approx(2 * 8.03e9 + 2 * matrices, rel=1e-3)


@pytest.mark.parametrize(("recipe", "master_bytes"), [("delayed", 2), ("tensorwise", 4)])
def test_remainders_stand_for_master_weights_only_under_delayed_fp8(recipe, master_bytes):
    job = {"precision": "fp8", "fp8_recipe": recipe, "fp8_param_gather": False, "master_weights": "remainders"}
    assert GIB * rank(**job).optimizer_gib == approx((master_bytes + 8) * 8.03e9 / 8, rel=1e-3)


@pytest.mark.parametrize(
    ("version", "flags"),
    [("0.21", "--layer-wise-param-layout compact"), ("0.20", "--no-use-layer-wise-param-layout")],
)
def test_muon_is_exported_without_padding_and_a_script_with_it_is_doubted(tmp_path, version, flags):
    job = {"device": "h100", "gpus": 8, "tp": 1, "optimizer": "muon", "framework_version": version}
    line = " ".join(planner.export("llama3-8b", **job).data["args"])
    assert flags in line
    for words, is_padded in ((line, False), (line.replace(flags, ""), True)):
        script = tmp_path / "train.sh"
        script.write_text(f"torchrun --nproc_per_node 8 pretrain_gpt.py {words}")
        assert any("not padded" in note for note in planner.load(script, device="h100").notes) == is_padded


@pytest.mark.parametrize(
    "settings",
    [
        {"cuda_graph_scope": "step", "recompute_layers": "all", "micro_batch": 4},
        {"pp": 4, "global_batch": 64},
    ],
)
def test_the_pool_adds_no_more_than_the_optimizers_copy_to_any_rank(settings):
    job = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 32, "tp": 1, "cuda_graphs": True} | settings
    narrow, wide = (planner.estimate("llama3-8b", **job, grad_dtype=dtype).predicted for dtype in ("bf16", "fp32"))
    for with_copy, without in zip(narrow.memory_by_rank, wide.memory_by_rank, strict=True):
        assert with_copy.activations_gib == approx(without.activations_gib)
        assert with_copy.temporary_gib - without.temporary_gib == approx(with_copy.optimizer_gib / 3)


@pytest.mark.parametrize(
    ("job", "rival"),
    [
        ({"device": "h100"}, {"moe_dispatcher": "hybridep"}),
        (
            {"device": "gb200", "fp8_recipe": "mxfp8", "cuda_graph_scope": "step", "moe_dispatcher": "hybridep"},
            {"cuda_graphs": True},
        ),
    ],
)
def test_fixing_a_knob_finds_no_faster_plan_for_quantised_experts(job, rival):
    job = job | {"gpus": 8, "seq_len": 4096, "global_batch": 64, "precision": "fp8", "gap": 0, "alternatives": 0}
    free, fixed = (planner.search("gpt-oss-20b", **job | more).plan.predicted for more in ({}, rival))
    assert free.step_time_s <= fixed.step_time_s * 1.0001
