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
