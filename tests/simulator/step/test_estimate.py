"""Whole estimates against published formulas, real readings, and what must hold for any plan."""

import json
import random
import runpy
from itertools import combinations, pairwise, product
from pathlib import Path

import pytest

import planner
from planner import catalog
from planner.optimize.problem import objective_of
from planner.scenarios import priced, scenario_of
from simulator.cost.costing import Costing
from simulator.cost.passes import Passes

random_job = runpy.run_path(str(Path(__file__).parents[2] / "planner/optimize/random_jobs.py"))["random_job"]
GIB = 2**30
LLAMA_3_8B_PARAMETERS = 8_030_261_248
GPT = {"layers": 8, "hidden": 6144, "ffn_hidden": 24576, "heads": 64, "vocab": 51200, "learned_positions": 2048}
GPT |= {"gated_mlp": False, "norm": "layernorm", "dropout": True, "tied_embeddings": True}


def llama(**settings):
    given = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 32, "tp": 1} | settings
    return planner.estimate("llama3-8b", **given).predicted


@pytest.mark.parametrize(("zero", "gradient", "moments"), list(product(range(4), [4, 2], [8, 4])))
def test_bytes_a_parameter(zero, gradient, moments):
    """Rajbhandari et al. 2020, figure 1: each stage divides one more of the three by the replicas.

    Megatron's 16-bit moments come with its precision-aware optimizer, whose master weight takes 2 bytes.
    Its FSDP keeps fp32 main weights all the same.
    """
    master = 4 if moments == 8 or zero >= 2 else 2
    dtypes = {"grad_dtype": "fp32" if gradient == 4 else "bf16", "optimizer_dtype": "fp32" if moments == 8 else "bf16"}
    (rank,) = llama(zero=zero, **dtypes).memory_by_rank
    expected = 2 / (8 if zero == 3 else 1), gradient / (8 if zero >= 2 else 1), (master + moments) / (8 if zero else 1)
    found = (gib * GIB / LLAMA_3_8B_PARAMETERS for gib in (rank.weights_gib, rank.gradients_gib, rank.optimizer_gib))
    assert tuple(found) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "shards"), [({"zero_group": 4}, 4), ({"cp": 2}, 8), ({"framework": "torchtitan"}, 8)]
)
def test_fully_sharded_state_divides_by_the_ranks_that_share_it(settings, shards):
    (rank,) = llama(zero=3, **settings).memory_by_rank
    each = 16 if "framework" in settings else 18  # PyTorch's FSDP keeps no 16-bit shard beside the fp32 one
    total_gib = rank.weights_gib + rank.gradients_gib + rank.optimizer_gib
    assert total_gib * GIB == pytest.approx(each * LLAMA_3_8B_PARAMETERS / shards)


@pytest.mark.parametrize(("tp", "split"), [(1, False), (8, False), (8, True)])
def test_korthikantis_activation_formulas(tp, split):
    """Korthikanti et al. 2022, table 2, which leaves out a few bytes a token for the norms' statistics."""
    s, b, h, a = 2048, 4, 6144, 64
    job = {"seq_len": s, "global_batch": b, "micro_batch": b, "attention": "unfused"}
    plan = planner.load({"model": GPT}, device="a100", gpus=tp, tp=tp, sequence_parallel=split, **job)
    costing = Costing.of(Passes(scenario_of(plan)), plan.strategy)
    selective = s * b * h * (34 / tp if split else 10 + 24 / tp)
    expected = {
        (): selective + 5 * a * s * s * b / tp,
        ("core_attn",): selective,
        None: 2 * s * b * h / (tp if split else 1),
    }
    for modules, saved_bytes in expected.items():
        assert costing.cost(costing.body[0], modules).saved_bytes == pytest.approx(saved_bytes, rel=0.005)


def test_model_flops():
    """Korthikanti et al. 2022, appendix A, with half of attention masked."""
    batch, s, layers, h, vocab = 16, 2048, 8, 6144, 51200
    flops = 72 * batch * layers * s * h**2 * (1 + s / (12 * h) + vocab / (12 * h * layers))
    for more in ({"tp": 1}, {"tp": 4, "pp": 2, "recompute_layers": "all"}):
        p = planner.estimate({"model": GPT}, device="a100", gpus=8, seq_len=s, global_batch=batch, **more).predicted
        assert p.mfu * p.step_time_s * 8 * 312e12 == pytest.approx(flops, rel=1e-3)
        assert p.tokens_per_s * p.step_time_s == pytest.approx(batch * s)


def random_plan(seed):
    plan, options = random_job(seed)
    objective = objective_of(plan, options, None)
    layout = random.Random(seed).choice(list(objective.layouts))
    return objective.job_with(layout.choices).replace(strategy=layout.strategy(plan.cluster.gpus))


@pytest.mark.parametrize("seed", range(25))
def test_more_recompute_never_keeps_more_bytes(seed):
    plan = random_plan(seed)
    costing = Costing.of(Passes(scenario_of(plan)), plan.strategy)
    names = ("core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "shared_experts")
    order = random.Random(seed).sample(names, len(names))
    growing = [*(tuple(sorted(order[:count])) for count in range(len(order) + 1)), None]
    for layer, choices in product(costing.body, (growing, [(), ("per_op",), None])):
        kept = [cost.saved_bytes + cost.host_bytes for cost in (costing.cost(layer, modules) for modules in choices)]
        assert all(more >= less >= 0 for more, less in pairwise(kept)), layer.kind.name


@pytest.mark.parametrize("seed", range(25))
def test_the_parts_of_a_prediction_add_up(seed):
    plan = random_plan(seed)
    p = priced(plan.replace(strategy=plan.strategy.replace(recompute_layers=seed % 3))).predicted
    assert sum(p.time_by_cause_s.values()) == pytest.approx(p.step_time_s)
    assert p.step_time_range_s[0] < p.step_time_s < p.step_time_range_s[1]
    assert p.fits or not p.safe
    assert p.peak_allocated_gib <= p.peak_reserved_gib
    for rank in p.memory_by_rank:
        parts = rank.weights_gib, rank.gradients_gib, rank.optimizer_gib, rank.activations_gib, rank.temporary_gib
        assert min(parts) >= 0 and sum(parts) == pytest.approx(rank.allocated_gib)


def test_a_prediction_ignores_what_rides_along():
    plan = planner.load("llama3-8b", device="h100", gpus=8, tp=2)
    labelled = plan.replace(
        id="run-7",
        model=plan.model.replace(name="gpt3-175b"),
        measured={"oom": True, "step_time_s": 1e3},
        meta={"source": "other", "tier": "extra"},
    )
    assert priced(labelled).predicted == priced(plan).predicted


def test_allocated_memory_on_b200_is_within_one_percent(shared):
    runs = [json.loads(line) for line in (shared / "measured/simumax.jsonl").read_text("utf-8").splitlines()]
    read = [run for run in runs if "peak_allocated_gib" in run["measured"]]
    assert len(read) == 10
    for run in read:
        found_gib = planner.estimate(run).predicted.peak_allocated_gib
        assert found_gib == pytest.approx(run["measured"]["peak_allocated_gib"], rel=0.01), run["id"]


@pytest.mark.parametrize("framework", catalog.names("frameworks"))
def test_every_device_prices_a_plan_and_unmeasured_ones_say_so(framework):
    fitted, widths = catalog.fitted(), {}
    for device in catalog.names("devices"):
        p = llama(device=device, framework=framework, zero=3, precision="fp16")
        assert 0.005 < p.mfu < 0.9, device
        assert (f"device {device}" in p.unvalidated) == (device not in fitted.measured_devices)
        assert (f"framework {framework}" in p.unvalidated) == (framework not in fitted.measured_frameworks)
        widths[device] = len(p.unvalidated), round(p.step_time_range_s[1] / p.step_time_range_s[0], 6)
    assert len(set(widths.values())) == 2
    for (_, narrow), (_, wide) in combinations(sorted(set(widths.values())), 2):
        assert narrow < wide


def test_no_fitted_kernel_beats_its_datasheet():
    for name, framework in product(catalog.names("devices"), catalog.names("frameworks")):
        c = catalog.fitted().constants(catalog.device(name), framework)
        shares = c.matmul_efficiency, c.matmul_efficiency * c.sustained_share, c.memory_efficiency
        assert max(*shares, c.vendor_attention_efficiency, c.flash2_efficiency, c.flash1_efficiency) <= 1, name


def test_nanotrons_tp_stalls_only_in_a_pipeline_between_nodes():
    """In Hugging Face's sweeps, such a step takes as long for a micro-batch of 1 as of 2, so half the batch is free."""

    def step_s(gpus, micro_batch):
        settings = {"framework": "nanotron", "tp": 4, "pp": 2, "global_batch": 8 * gpus * micro_batch}
        return llama(gpus=gpus, micro_batch=micro_batch, **settings).step_time_s

    assert step_s(16, 2) < 1.15 * step_s(16, 1)
    assert step_s(8, 2) > 1.5 * step_s(8, 1)
