"""The host's launches, and the terms of a whole step, worked out by hand."""

import math

import numpy as np
import pytest
from pytest import approx

from planner.plan import Calibration
from simulator.cost.overlap import with_launches_s
from simulator.spec import Constants
from simulator.step.trust import step_time_range_s

PARAMETERS = 4 * 1024**2 + 3 * 1024 * 4096 + 2 * 1024  # of a layer
# Two norms, four matmuls, the rotation, the activation, two residuals, and attention, which counts twice.
LAUNCHES = 12
MOE = {"moe": {"experts": 16, "top_k": 2, "expert_ffn_hidden": 1024}}


def test_the_soft_maximum_lies_between_the_sum_and_the_maximum():
    assert with_launches_s(3, 4, 1) == approx(7)
    assert with_launches_s(3, 4, 2) == approx(5)
    assert with_launches_s(np.array([3.0, 1]), np.array([4.0, 0]), np.array(60.0)) == approx([4, 1])


def test_a_layer_that_the_host_bounds_takes_its_launches(ideal):
    priced = ideal(launch_s=1e-3, backward_launch_factor=1.5, host_sharpness=20)
    assert (priced.forward.total_s, priced.backward.total_s) == approx((LAUNCHES * 1e-3, 1.5 * LAUNCHES * 1e-3))


def test_a_layer_with_a_router_has_a_softer_maximum(ideal):
    priced = ideal(MOE, launch_s=1e-4, host_sharpness=20, synced_host_sharpness=2)
    launches_s = sum(op.launch_s for op in priced.ops.values())
    assert priced.forward.total_s == approx(math.hypot(priced.forward.device_s, launches_s))


@pytest.mark.parametrize(
    ("settings", "launches"),
    [
        ({"gpus": 2, "tp": 2, "sequence_parallel": False, "collective_launch_factor": 1.5}, LAUNCHES + 2 * 1.5),
        ({"model": {"dropout": True}, "dropout_launches": 4}, LAUNCHES + 4),
        ({"framework": "generic", "plain_launch_share": 0.5}, LAUNCHES / 2),
        ({"precision": "fp8", "cast_launches": 1}, LAUNCHES + 4),
        ({"cuda_graphs": True, "graph_share": 0.25}, LAUNCHES / 4),
        ({"cuda_graphs": True, "cuda_graph_scope": "step"}, LAUNCHES / 50),
        ({"compile": True, "compile_share": 0.5}, LAUNCHES / 2),
        ({"gpus": 2, "pp": 2, "blocking_launch_factor": 1.5}, 1.5 * LAUNCHES),
        ({"gpus": 2, "pp": 2, "vpp": 2, "global_batch": 2, "blocking_launch_factor": 1.5}, LAUNCHES),
    ],
)
def test_what_adds_launches_and_what_spares_them(ideal, settings, launches):
    assert ideal(launch_s=1e-3, **settings).forward.host == approx(launches * 1e-3)


@pytest.mark.parametrize(
    ("settings", "launched"),
    [
        ({}, 15),
        ({"cuda_graphs": True}, 15),
        ({"cuda_graphs": True, "cuda_graph_scope": "step", "moe_dispatcher": "deepep"}, 15),
        ({"cuda_graphs": True, "cuda_graph_scope": "step", "moe_dispatcher": "hybridep"}, 15 / 50),
        ({"framework": "torchtitan"}, 0),
    ],
)
def test_only_a_graph_of_the_step_with_hybridep_holds_the_experts(ideal, settings, launched):
    up = ideal(MOE, expert_launch_s=1e-3, graph_share=0.25, **settings).ops["experts_up"]
    assert up.launch_s == approx(launched * 1e-3)


def test_ep_overlap_costs_the_host_more(ideal):
    layout = {"gpus": 2, "ep": 2, "global_batch": 8, "launch_s": 1e-3}
    assert ideal(MOE, overlap_ep=True, **layout).forward.host == approx(1.15 * ideal(MOE, **layout).forward.host)


def test_a_python_loop_launches_each_experts_operators(ideal):
    layout = {"framework": "transformers", "launch_s": 1e-3}
    added_s = ideal(MOE, expert_kernel="loop", **layout).forward.host - ideal(MOE, **layout).forward.host
    assert added_s == approx(16 * 12e-3)


def test_deepspeeds_hooks_put_a_floor_under_each_pass_of_zero_3(ideal):
    layout = {"gpus": 2, "global_batch": 2, "module_hooks_s": 0.1, "host_sharpness": 20}
    priced = ideal(framework="deepspeed", zero=3, **layout)
    assert (priced.forward.total_s, priced.backward.total_s) == approx((0.1, 0.1))
    assert ideal(framework="deepspeed", zero=2, **layout).forward.host == approx(0)
    assert ideal(framework="fsdp", zero=3, **layout).forward.host == approx(0)


def test_a_busy_device_hides_the_hosts_part_of_starting_a_pass(ideal):
    start = {"pass_s": 1e-5, "pass_launch_s": 1e-3, "host_sharpness": 20}
    assert ideal(**start).step.table.pass_s == approx(1e-5)
    assert ideal(launch_s=1e-3, **start).step.table.pass_s == approx(1e-5 + 1e-3)


def test_a_step_is_its_micro_batches_its_optimizer_and_its_overhead(ideal):
    one_s, three_s = (ideal(global_batch=batch, step_s=0.5, pass_s=0.1).step_s for batch in (1, 3))
    priced = ideal()
    micro_batch_s = priced.step_s - priced.causes["optimizer"] + 2 * 0.1
    assert three_s - one_s == approx(2 * micro_batch_s)
    assert one_s == approx(priced.step_s + 0.5 + 2 * 0.1)
    assert ideal(step_s=0.5, cuda_graphs=True, cuda_graph_scope="step").step.table.step_s == approx(0.25)


def test_adam_streams_its_state_and_muon_adds_five_newton_schulz_steps(ideal):
    # The master weight and two moments, read and written; the gradient, read twice and zeroed; the 16-bit weight.
    adam_s = (24 + 12 + 2) * PARAMETERS / 1e12
    assert ideal(optimizer_factor=1.5).state.optimizer_s == approx(1.5 * adam_s)
    assert ideal(gpus=4, global_batch=4, zero=2).state.optimizer_s == approx(adam_s / 4)
    muon_s = ideal(optimizer="muon", optimizer_factor=0).state.optimizer_s
    shapes = [(1024, 3072), (1024, 1024), (1024, 8192), (1024, 4096)]
    assert muon_s == approx(sum(5 * (4 * m * m * n + 2 * m**3) for m, n in shapes) / 100e12, rel=0.12)


def test_an_offloaded_optimizer_crosses_the_link_and_streams_the_hosts_memory(ideal):
    state = ideal(framework="deepspeed", zero=2, optimizer_offload=True).state
    assert state.optimizer_s == approx(6 * PARAMETERS / 8e9 + 34 * PARAMETERS / 150e9)


def test_foreach_adam_passes_over_twenty_tensors_where_the_fused_one_has_seven(ideal):
    fused_s, foreach_s = (ideal(framework="fsdp", fused_optimizer=fused).state.optimizer_s for fused in (True, False))
    assert foreach_s - fused_s == approx((20 - 7) * 4 * PARAMETERS / 1e12)


def test_autocast_casts_each_weight_and_its_gradient_in_every_micro_batch(ideal):
    pure = {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}
    mixed, plain = (ideal(framework="transformers", global_batch=3, **job) for job in ({}, pure))
    weights = 4 * PARAMETERS + 2 * 1024**2 + 1024
    assert mixed.causes["elementwise"] - plain.causes["elementwise"] == approx(3 * (6 + 6 + 12) * weights / 1e12)
    assert "dp" not in mixed.causes


def test_the_wrappers_of_sharding_and_of_split_sequences_add_up_on_the_host(ideal):
    hooks = {"unit_hooks_s": 1, "module_hooks_s": 2, "split_hooks_s": 4, "gpus": 4, "global_batch": 4}
    assert ideal(framework="transformers", zero=0, **hooks).forward.host == approx(0)
    assert ideal(framework="transformers", zero=3, **hooks).forward.host == approx(1)
    assert ideal(framework="transformers", zero=3, cp=2, cp_mode="all_gather", **hooks).backward.host == approx(5)
    assert ideal(framework="transformers-deepspeed", zero=3, cp=2, cp_mode="a2a", **hooks).forward.host == approx(6)


def test_ligers_loss_reads_the_head_and_adds_to_its_gradient_once_for_each_piece(ideal):
    """2,048 tokens in pieces of 128 rows, on a device whose memory decides."""
    slow = {"device": {"memory_gb_per_s": 1}, "model": {"vocab": 16 * 1024}, "framework": "transformers"}
    heads_s = []
    for fused in (False, True):
        priced = ideal(fused_cross_entropy=fused, loss_kernel="linear", **slow)
        costing = priced.step.costing
        _, head, _ = costing.passes.priced_ops(costing.last.kind.parts[-1], costing.grid)
        heads_s.append(sum(head.kernel))
    assert heads_s[1] - heads_s[0] == approx(15 * (2 + 2 + 8) * 16 * 1024**2 / 1e9)


def test_recompute_runs_the_forward_again_and_so_does_dpos_reference_model(ideal):
    priced = ideal(recompute_layers="all")
    assert priced.causes["recompute"] == approx(4 * priced.forward.total_s)
    selective = ideal(recompute_modules="core_attn")
    assert selective.causes["recompute"] == approx(4 * selective.forward.attention)

    pairs = {"framework": "transformers-deepspeed", "zero": 1, "global_batch": 2, "micro_batch": 2}
    plain = ideal(objective="pairs", **pairs).step.table.rows[0].under(-1)
    dpo = ideal(objective="dpo", **pairs).step.table.rows[0].under(-1)
    assert dpo.forward_s + dpo.backward_s == approx(2 * plain.forward_s + plain.backward_s)


def test_time_follows_the_mean_sample_and_memory_the_longest(ideal):
    varied = ideal(sample_tokens=512)
    assert varied.step_s == approx(ideal(seq_len=512).step_s)
    assert varied.step.table.rows[0].under(-1).saved_bytes == ideal().step.table.rows[0].under(-1).saved_bytes


def test_each_doubling_of_the_nodes_brings_a_slower_straggler(ideal):
    layout = {"gpus": 64, "global_batch": 64}
    assert ideal(straggler_share=0.1, **layout).step_s == approx(1.3 * ideal(**layout).step_s)
    assert ideal(time_scale=2, **layout).step_s == approx(2 * ideal(**layout).step_s)


def test_the_range_is_lopsided_and_widens_with_what_is_untested():
    constants = Constants(time_spread=0.15, time_lopsidedness=2)
    assert step_time_range_s(constants, 1, ()) == approx((math.exp(-0.1), math.exp(0.2)))
    assert step_time_range_s(constants, 1, ("device",))[1] == approx(math.exp(0.25))


def test_a_calibration_may_name_a_retired_constant(ideal):
    assert Calibration(device="h100", factors={"ring_stall_share": 2}).factors == {"ring_stall_share": 2}
    layout = {"gpus": 4, "cp": 2, "pp": 2}
    assert ideal(ring_stall_share=2, **layout).step_s == ideal(**layout).step_s
