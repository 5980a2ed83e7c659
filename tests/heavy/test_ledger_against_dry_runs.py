"""The frameworks' own steps judge the estimate, on seeded random plans, and the search's winners.

Most models are cut to a few layers, so that a dry run takes seconds and many families and options get their turn. What
belongs to the ends of the model then weighs most, such as a cached block of the vocabulary's size. So reserved memory
is held to its target on whole models.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

import planner
from planner import catalog
from planner.frameworks.tracing import limits
from planner.frameworks.tracing.records import Trace
from planner.trials.verify import WORKER_ENVIRONMENT, ranks_to_trace, traced_rank

pytestmark = pytest.mark.heavy

DRIVER = Path(__file__).parent / "drivers" / "trace_plans.py"
OLD_TORCHTITAN = Path(sys.prefix) / "torchtitan-0.2.2"
LAYERS = 4
HUGGING_FACE_MODELS = ("llama3-8b", "mistral-7b", "qwen2.5-7b", "qwen3-8b", "llama3.2-3b", "gemma2-9b", "qwen3-30b-a3b")
TORCHTITAN_MODELS = ("llama3-8b", "llama3-70b", "qwen3-8b", "qwen3-32b", "qwen3-30b-a3b")
FRAMEWORKS = ("transformers", "transformers-deepspeed", "torchtitan 0.4.0", "torchtitan 0.2.2")
OTHER_FAMILIES = ("llama2-7b", "gemma3-27b", "phi-4", "mixtral-8x7b", "gpt-oss-20b", "deepseek-v2-lite", "glm-4.5")
# Each with how often it is drawn.
HUGGING_FACE_OPTIONS = (
    (0.15, {"precision": "fp16"}),
    (0.1, {"precision": "fp32"}),
    (0.15, {"attention": "unfused"}),
    (0.15, {"fused_optimizer": False}),
    (0.15, {"sync_each_batch": False}),
    (0.2, {"lora_dropout": 0.05}),
    (0.15, {"lora_targets": "q,v"}),
    (0.15, {"lora_targets": "gate,up,down"}),
    (0.15, {"trainer": "llama-factory"}),
    (0.2, {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}),
)
MOST_WHOLE_LAYERS = 48
RANDOM_PLANS = 40
WHOLE_PLANS = 24
SEARCHES = 40


def random_job(draw, framework, is_cut=True, other_families=()):
    name, _, version = framework.partition(" ")
    preset = draw.choice(TORCHTITAN_MODELS if version else HUGGING_FACE_MODELS + other_families)
    model = planner.load(preset, device="h100").model
    if is_cut:
        model = model.replace(layers=LAYERS, mtp_layers=0, encoders=())
    settings = {"framework": name, "device": "h100", "gpus": draw.choice([8, 16, 32])}
    settings["seq_len"] = draw.choice([2048, 4096, 8192])
    if version:
        settings |= {"framework_version": version, "fused_cross_entropy": draw.random() < 0.6}
    else:
        liger = not model.moe and draw.random() < 0.3
        settings |= {"fused_kernels": liger, "fused_cross_entropy": liger, "lora_rank": draw.choice([0, 0, 16])}
    return {"model": model.to_dict()}, settings


def random_strategy(draw, framework, has_experts):
    strategy = {"micro_batch": draw.choice([1, 1, 2]), "recompute_layers": draw.choice([0, "all"])}
    if framework == "transformers":
        return strategy | {"zero": draw.choice([0, 2, 3, 3])}
    if framework == "transformers-deepspeed":
        return strategy | {"zero": draw.choice([1, 2, 3, 3]), "grad_dtype": draw.choice(["fp32", "bf16"])}
    strategy |= {"tp": draw.choice([1, 1, 2, 4]), "pp": draw.choice([1, 1, 2]), "ep": 4 if has_experts else 1}
    if not strategy["recompute_layers"] and draw.random() < 0.5:
        strategy["recompute_modules"] = "per_op"
    return strategy


def is_traceable(plan):
    if plan.objections or any(limits.obstacles(plan)):
        return False
    if plan.framework_version == "torchtitan 0.2.2":  # it pipelines only Llamas, and mixes precision only under FSDP
        return plan.strategy.dp > 1 and (plan.strategy.pp == 1 or plan.model.qk_norm == "none")
    return True


def random_plan(seed, is_cut):
    """One that fits, since a full device gives its cached blocks back."""
    draw = random.Random(f"plan {seed} {is_cut}")
    framework = FRAMEWORKS[seed % len(FRAMEWORKS)]
    while True:
        model, settings = random_job(draw, framework, is_cut, OTHER_FAMILIES)
        settings |= random_strategy(draw, framework, "moe" in model["model"])
        if framework.startswith("transformers"):
            for share, options in HUGGING_FACE_OPTIONS:
                settings |= options if draw.random() < share else {}
        pp = settings.get("pp", 1)
        replicas = settings["gpus"] // (settings.get("tp", 1) * pp)
        settings["global_batch"] = replicas * settings["micro_batch"] * draw.choice([1, 2] if pp == 1 else [4])
        if model["model"]["layers"] > MOST_WHOLE_LAYERS:
            continue
        plan = planner.estimate(model, **settings)
        if is_traceable(plan) and plan.predicted.fits:
            return plan


def random_winner(seed):
    """On a device as much smaller as the model is shorter, so that memory still decides."""
    draw = random.Random(f"search {seed}")
    framework = FRAMEWORKS[seed % (len(FRAMEWORKS) - 1)]  # the releases that the planner exports by default
    while True:
        model, settings = random_job(draw, framework)
        settings["device"] = catalog.device("h100").replace(memory_gib=draw.choice([12, 16, 20, 24])).to_dict()
        settings["global_batch"] = 2 * settings["gpus"]
        settings |= dict.fromkeys(("activation_offload", "optimizer_offload", "weight_offload", "cuda_graphs"), False)
        settings |= {"cp": 1, "overlap_tp": False, "moe_dispatcher": "alltoall"}
        try:
            plan = planner.search(model, **settings).plan
        except planner.NothingFitsError:
            continue
        if is_traceable(plan):
            return plan


def cut_plan(preset, settings):
    model = planner.load(preset, device="h100").model.replace(layers=LAYERS)
    return planner.estimate({"model": model.to_dict()}, **settings)


def dry_runs(plans, folder):
    """Each plan's traced ranks."""
    for is_old in (False, True):
        batch = folder / f"old-{is_old}"
        batch.mkdir()
        for index, plan in enumerate(plans):
            if is_old == (plan.framework_version == "torchtitan 0.2.2"):
                for rank in ranks_to_trace(plan.predicted):
                    plan.save(batch / f"{index}.{rank}.json")
        folders = filter(None, [str(OLD_TORCHTITAN), os.environ.get("PYTHONPATH")])
        path = {"PYTHONPATH": os.pathsep.join(folders)} if is_old else {}
        subprocess.run([sys.executable, DRIVER, batch], env=os.environ | WORKER_ENVIRONMENT | path, check=True)
    return [
        [traced_rank(plan, rank, read_trace(folder, index, rank)) for rank in ranks_to_trace(plan.predicted)]
        for index, plan in enumerate(plans)
    ]


def read_trace(folder, index, rank):
    (path,) = folder.glob(f"*/{index}.{rank}.trace")
    return Trace.model_validate_json(path.read_bytes())


def errors(plans, traced):
    """Of allocated memory, and of reserved."""
    allocated, reserved = [], []
    for plan, ranks in zip(plans, traced, strict=True):
        allocated.append(plan.predicted.peak_allocated_gib / max(rank.peak_allocated_gib for rank in ranks) - 1)
        reserved.append(plan.predicted.peak_reserved_gib / max(rank.peak_reserved_gib for rank in ranks) - 1)
    print(f"mean errors: allocated {mean(map(abs, allocated)):.1%}, reserved {mean(map(abs, reserved)):.1%}")
    return allocated, reserved


@pytest.mark.parametrize(
    ("is_cut", "count", "reserved_error"),
    [(True, RANDOM_PLANS, 0.08), (False, WHOLE_PLANS, 0.05)],
    ids=["cut", "whole"],
)
def test_the_estimate_agrees_on_random_plans(tmp_path, is_cut, count, reserved_error):
    plans = [random_plan(seed, is_cut) for seed in range(count)]
    allocated, reserved = errors(plans, dry_runs(plans, tmp_path))
    assert mean(map(abs, allocated)) < 0.02
    assert mean(map(abs, reserved)) < reserved_error
    assert min(allocated) > -0.08


def test_the_winners_of_random_searches_fit(tmp_path):
    plans = [random_winner(seed) for seed in range(SEARCHES)]
    traced = dry_runs(plans, tmp_path)
    allocated, _ = errors(plans, traced)
    assert mean(map(abs, allocated)) < 0.02
    assert [seed for seed, ranks in enumerate(traced) if not all(rank.fits for rank in ranks)] == []
    fullness = [
        max(rank.peak_allocated_gib for rank in ranks) / plan.predicted.capacity_gib
        for plan, ranks in zip(plans, traced, strict=True)
    ]
    assert mean(fullness) > 0.5  # or memory would have decided nothing


def test_torchtitan_keeps_its_tensors_in_the_types_that_are_priced(tmp_path):
    pure_bf16 = {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}
    job = {"framework": "torchtitan", "framework_version": "0.4.0", "device": "h100", "gpus": 4, "seq_len": 2048}
    job |= {"global_batch": 16, "zero": 3}
    cases = [
        ("llama3-8b", {"lora_rank": 16}),
        ("llama3.2-1b", {"lora_rank": 16}),  # its head is tied
        ("deepseek-v2-lite", {"lora_rank": 16, "ep": 4}),
        ("llama3-8b", pure_bf16),
        ("llama3-8b", pure_bf16 | {"framework_version": "0.2.2", "pp": 2}),
    ]
    plans = [cut_plan(preset, job | settings) for preset, settings in cases]
    allocated, _ = errors(plans, dry_runs(plans, tmp_path))
    assert allocated == pytest.approx([0] * len(cases), abs=0.05)


def test_torchtitans_chunked_loss_adds_up_the_heads_gradient_beside_all_activations(tmp_path):
    job = {"framework": "torchtitan", "framework_version": "0.4.0", "device": "h100", "gpus": 8, "seq_len": 4096}
    job |= {"global_batch": 32, "micro_batch": 2, "zero": 3, "cross_entropy_chunks": 8}
    cases = [
        ("llama3-8b", {}),
        ("llama3-8b", {"tp": 2}),
        ("llama3-8b", {"pp": 2}),
        ("llama3-8b", {"grad_dtype": "bf16"}),
        ("llama3.2-1b", {}),
    ]
    plans = [cut_plan(preset, job | settings) for preset, settings in cases]
    allocated, _ = errors(plans, dry_runs(plans, tmp_path))
    assert allocated == pytest.approx([0] * len(cases), abs=0.025)


def test_torchtitans_context_parallelism_saves_what_is_priced(tmp_path):
    job = {"framework": "torchtitan", "framework_version": "0.4.0", "device": "h100", "gpus": 8, "seq_len": 32768}
    job |= {"global_batch": 8, "zero": 3, "cp": 4}
    cases = [{"cp_mode": "all_gather"}, {"cp_mode": "a2a"}, {"cp_mode": "all_gather", "pp": 2}]
    plans = [cut_plan("llama3-8b", job | settings) for settings in cases]
    assert all(map(is_traceable, plans))
    allocated, _ = errors(plans, dry_runs(plans, tmp_path))
    assert allocated == pytest.approx([0] * len(cases), abs=0.03)


def test_the_command_traces_a_plan_for_calibrate_to_learn_from(cli, tmp_path):
    (tmp_path / "short.json").write_text(json.dumps(random_job(random.Random(0), "torchtitan 0.4.0")[0]))
    flags = ["--framework", "torchtitan", "--device", "h100", "--gpus", 8, "--pp", 2, "--global-batch", 8]
    result = cli("verify", tmp_path / "short.json", *flags, "--fit", "--json", "-o", tmp_path / "traced.json")
    assert result.status == 0, result.err
    plan, traced = result.json()["plan"], result.json()["traced"]
    assert traced["peak_allocated_gib"] == pytest.approx(plan["predicted"]["peak_allocated_gib"], rel=0.05)
    assert cli("calibrate", tmp_path / "traced.json", "-o", tmp_path / "calibration.yaml").status == 0


def test_ligers_other_loss_gets_all_the_logits_in_fp32():
    job = {"seq_len": 4096, "global_batch": 8, "fused_cross_entropy": True, "loss_kernel": "chunked"}
    layout = {"gpus": 1, "zero": 0, "micro_batch": 4, "recompute_layers": "all"}
    result = planner.verify("llama3.2-1b", framework="transformers", device="h100", **job, **layout)
    assert result.plan.predicted.peak_allocated_gib == pytest.approx(result.traced.peak_allocated_gib, rel=0.02)


def test_a_shape_that_no_family_has_is_refused(cli, tmp_path):
    model = {"layers": 1, "hidden": 256, "ffn_hidden": 1024, "heads": 4, "vocab": 1000, "gated_mlp": False}
    (tmp_path / "odd.json").write_text(json.dumps({"model": model}))
    result = cli("verify", tmp_path / "odd.json", "--framework", "transformers", "--device", "h100", "--zero", 0)
    assert result.status == 2
    assert "the nearest model, LlamaForCausalLM, has" in result.err
