"""Each kernel's time, worked out by hand, and the shipped rates against published timings."""

import pytest
from pytest import approx

from planner import catalog
from simulator.hardware import kernels
from simulator.hardware.host import host_copy_rate
from simulator.spec import Cluster, Constants

TOKENS = 2048
DOWN_S = 2 * TOKENS * 4096 * 1024 / 100e12  # the MLP's second matmul, at 100 TFLOP/s
ATTENTION_S = 4 * TOKENS * (TOKENS / 2) * 1024 / 100e12  # two products, over half the square
MOE = {"moe": {"experts": 8, "top_k": 2, "expert_ffn_hidden": 2048}}


def test_a_matmul_and_each_of_its_gradients_take_their_flops(ideal):
    assert ideal().ops["mlp_down"].kernel == approx((DOWN_S, DOWN_S, DOWN_S))


@pytest.mark.parametrize(
    ("settings", "speed"),
    [
        ({"matmul_efficiency": 0.8, "sustained_share": 0.5}, 0.4),
        ({"precision": "fp8"}, 2),
        ({"precision": "fp8", "fp8_share": 0.9, "fp8_sustained_share": 0.5, "block_fp8_share": 0.1}, 0.9),
        ({"precision": "fp8", "fp8_recipe": "blockwise", "block_fp8_share": 0.75}, 1.5),
        ({"precision": "fp8", "fp8_recipe": "mxfp8", "block_fp8_share": 0.75}, 1.5),
        ({"precision": "nvfp4", "fp4_share": 0.75}, 3),
        ({"precision": "fp32"}, 0.5),
        ({"device": {"power_share": 0.25}, "power_exponent": 0.5}, 0.5),
        ({"matmul_ramp_depth": 4096}, 0.5),
    ],
)
def test_a_matmuls_rate(ideal, settings, speed):
    assert ideal(fp8_cast_factor=0, **settings).ops["mlp_down"].kernel.forward_s == approx(DOWN_S / speed)


def test_fp8_casts_the_input_going_forward_and_the_outputs_gradient_going_back(ideal):
    kernel = ideal(precision="fp8").ops["mlp_down"].kernel
    read_and_written_twice = 2 + 1 + 1
    assert kernel.forward_s == approx(DOWN_S / 2 + read_and_written_twice * TOKENS * 4096 / 1e12)
    assert kernel.backward_s == approx(DOWN_S / 2 + read_and_written_twice * TOKENS * 1024 / 1e12)


def test_a_matmul_of_few_rows_waits_for_its_weights(ideal):
    kernel = ideal(seq_len=8, kernel_floor_s=1e-6).ops["mlp_down"].kernel
    activation_bytes = 2 * 8 * (4096 + 1024)
    assert kernel.forward_s == approx(1e-6 + (activation_bytes + 2 * 4096 * 1024) / 1e12)
    assert kernel.weight_s == approx(1e-6 + (activation_bytes + 8 * 4096 * 1024) / 1e12)  # fp32, read and written


def test_a_part_filled_wave_wastes_its_idle_units(ideal):
    """16 x 8 tiles on 100 units take two waves, in which 72 places stay idle."""
    kernel = ideal(device={"compute_units": 100}, idle_tile_weight=0.5).ops["mlp_down"].kernel
    assert kernel.forward_s == approx(DOWN_S * (128 + 72 / 2) / 128)


def test_a_grouped_matmul_slows_down_with_few_rows_an_expert(ideal):
    flops_s = 2 * (2 * TOKENS) * 2048 * 1024 / 100e12
    down = ideal(MOE, grouped_share=0.8, expert_ramp_rows=512).ops["experts_down"]
    assert down.op.shape == (512, 1024, 2048, 8)
    assert down.kernel.forward_s == approx(flops_s / 0.8 / 0.5)


def test_attention_takes_half_the_square_and_its_backward_five_products_for_two(ideal):
    assert ideal().ops["attention"].kernel == approx((ATTENTION_S, 2.5 * ATTENTION_S, 0))


@pytest.mark.parametrize(
    ("settings", "speed"),
    [
        ({}, 0.8),
        ({"attention_kernel": "flash2"}, 0.4),
        ({"attention": "flash1"}, 0.2),
        ({"framework": "fsdp"}, 0.4),
        ({"framework": "fsdp", "attention_kernel": "flash3"}, 0.8),
        ({"framework": "fsdp", "device": {"generation": "blackwell"}}, 0.8),
        ({"framework": "fsdp", "device": {"bf16_tflops": 4 * 312, "memory_gb_per_s": 1e5}}, 0.4 * 2 * 3.12),
        ({"attention_ramp_tokens": TOKENS}, 0.4),
        ({"precision": "fp8", "fp8_attention": True, "fp8_attention_speedup": 1.25}, 1),
        ({"model": {"dropout": True}, "attention_dropout_factor": 2}, 0.4),
        ({"model": {"heads": 32}, "narrow_head_power": 0.5}, 0.4),
    ],
)
def test_attentions_rate(ideal, settings, speed):
    priced = ideal(vendor_attention_efficiency=0.8, flash2_efficiency=0.4, flash1_efficiency=0.2, **settings)
    assert priced.ops["attention"].kernel.forward_s == approx(ATTENTION_S / speed)


@pytest.mark.parametrize(("window", "document"), [(0, 512), (256, 2048), (256, 1024), (1024, 512), (0, 4096)])
def test_masks_leave_the_pairs_that_counting_finds(ideal, window, document):
    pairs = sum(min(position % document + 0.5, window or TOKENS) for position in range(TOKENS))
    op = ideal({"sliding_window": window}, document_tokens=document).ops["attention"].op
    assert op.flops == approx(4 * pairs * 1024)


def test_unfused_attention_computes_the_whole_square_and_streams_its_scores(ideal):
    ops = ideal({"dropout": True}, attention="unfused", document_tokens=128, score_bytes=10).ops
    assert ops["attention"].kernel == approx((2 * ATTENTION_S, 4 * ATTENTION_S, 0))
    assert ops["scores"].kernel.forward_s == approx(10 * 8 * TOKENS**2 / 1e12)


def test_an_activation_moves_three_tensors_forward_and_five_back(ideal):
    tensor_s = 2 * TOKENS * 4096 / 1e12
    kernel = ideal(elementwise_factor=1.5, memory_efficiency=0.5).ops["mlp_act"].kernel
    assert kernel == approx((3 * 3 * tensor_s, 3 * 5 * tensor_s, 0))
    assert ideal(compile=True, compile_share=0.5).ops["mlp_act"].kernel.forward_s == approx(1.5 * tensor_s)


@pytest.mark.parametrize(
    ("name", "gpus", "gb_per_s"), [("a100", 1, 25.6), ("a100", 8, 12.8), ("h100", 8, 18.75), ("gh200", 4, 360)]
)
def test_a_nodes_devices_share_the_way_to_the_host(name, gpus, gb_per_s):
    device = catalog.device(name)
    size = device.gpus_per_node
    cluster = Cluster(device=name, gpus=gpus, gpus_per_node=size, nvlink_domain=size, inter_node_gbit_per_gpu=100)
    assert host_copy_rate(device, cluster) == approx(1e9 * gb_per_s)


def shipped(name):
    device = catalog.device(name)
    return device, catalog.fitted().constants(device, "megatron")


@pytest.mark.parametrize(("name", "tflops"), [("a100", 271), ("h100", 795), ("b200", 1745)])
def test_large_matmuls_come_near_the_best_published_rate(name, tflops):
    """From stas00/ml-engineering, for the best shape of a short run."""
    assert 0.8 < kernels.matmul_rate(*shipped(name)) / (1e12 * tflops) < 1.05


@pytest.mark.parametrize(("name", "kernel", "tflops"), [("h100", "flash2", 333), ("h100", "vendor", 602)])
def test_attention_comes_near_the_published_rate(name, kernel, tflops):
    """Medians of FlashAttention-2's and 3's own benchmarks, causal, from 4,096 tokens on."""
    assert kernels.attention_rate(*shipped(name), kernel, 8192, 128) == approx(1e12 * tflops, rel=0.15)


def test_few_rows_cost_a_grouped_matmul_what_deepgemm_reports():
    """Its README has 932 TFLOP/s at 256 rows an expert, and 1,346 at 4,096."""
    for constants in (Constants(), shipped("h800")[1]):
        slowed = kernels.grouped_share(constants, 256) / kernels.grouped_share(constants, 4096)
        assert slowed == approx(932 / 1346, rel=0.12)
