"""Exporting a plan and reading it back gives the same plan, as far as the format carries it."""

import itertools
import json
import random

import pytest

from planner.frameworks.export import export
from planner.frameworks.writing.target import effective_job
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from simulator.cost.state import calls_for_bf16_optimizer
from simulator.errors import InputError
from simulator.soundness import checked_strategy

MODELS = ["llama3-8b", "qwen2.5-7b", "qwen3-30b-a3b", "mixtral-8x7b", "deepseek-v2-lite", "deepseek-v3"]
MEGATRON_MODELS = [*MODELS, "gpt2", "gpt-oss-20b", "qwen3-next-80b-a3b", "nemotron-h-56b", "glm-4.5"]
FRAMEWORK = {
    "megatron-bridge": "megatron",
    "torchtitan-toml": "torchtitan",
    "torchrun": "megatron",
    "slurm": "megatron",
}
SUFFIX = {"megatron-bridge": "yaml", "mindformers": "yaml", "torchtitan-toml": "toml", "deepspeed": "json"}
# What a format leaves to the user's code or to the command that starts it.
NOT_CARRIED = {
    "megatron": ["gpus"],
    "mindspeed": ["gpus"],
    "megatron-bridge": ["gpus", "model"],
    "torchtitan-toml": ["model"],
    "deepspeed": [
        "gpus",
        "model",
        "seq_len",
        "attention",
        "attention_kernel",
        "fused_cross_entropy",
        "lora_rank",
        "meta_device_init",
        "fused_activation",
    ],
    "mindformers": ["model", "fused_cross_entropy"],
}


# Two of these are drawn for each plan. A target that cannot write one refuses the plan.
RARER = {
    "loss_kernel": ["native", "best"],
    "fp8_recipe": ["delayed", "blockwise"],
    "fp8_param_gather": [False],
    "attention_kernel": ["flash2", "flash3", "cudnn", None],
    "moe_dispatcher": ["deepep", "alltoall"],
    "cuda_graphs": [True, False],
    "dataloader_mask": [True, False],
    "fused_activation": [False, None],
    "master_weights": ["remainders", "fp32"],
    "optimizer_dtype": ["bf16", "fp32"],
    "optimizer": ["muon", "adam"],
    "meta_device_init": [False, True],
    "immediate_grad_update": [False, True],
    "weight_offload": [True, False],
    "lora_rank": [8, 0],
}


def draw(rng, framework):
    pick, megatron = rng.choice, framework == "megatron"
    name = pick(MEGATRON_MODELS if megatron else MODELS)
    model = gather(name, {}).values["model"]
    flat, titan, routed = framework == "deepspeed", framework == "torchtitan", "moe" in model
    tp, pp, cp, dp = pick([1, 2, 4]), 1 if flat else pick([1, 2, 4]), 1 if flat else pick([1, 1, 2]), pick([2, 4, 8])
    vpp, micro_batch = pick([1, 2, 3]) if pp > 1 else 1, pick([1, 2])
    cuts = [0, *sorted(rng.sample(range(1, model["layers"]), pp * vpp - 1)), model["layers"]]
    by_rank = [pick([0, 1, 2]) for _ in range(pp)] * vpp
    recomputes = (
        [0, 0, "all"] + [1, 2] * (not flat and not titan) + [by_rank] * (megatron or framework == "mindformers")
    )
    recompute = pick(recomputes)
    modules = {
        "megatron": ["core_attn", "mlp"],
        "torchtitan": ["per_op"],
        "mindspeed": ["layernorm"],
        "mindformers": ["core_attn"],
    }
    settings = {
        "tp": tp,
        "pp": pp,
        "cp": cp,
        "vpp": vpp,
        "micro_batch": micro_batch,
        "gpus": tp * pp * cp * dp,
        "ep": pick([1, 2, 4]) if routed else 1,
        "etp": pick([1, tp]) if routed and framework in ("megatron", "mindspeed") else 1,
        "schedule": pick(["zbv", "dualpipev", None]) if titan and vpp == 2 else None,
        "zero": 3 if titan else pick([0, 1, 1, 2, 3] if pp == 1 and (flat or megatron) else [0, 1]),
        "zero_group": pick([None, None, 2 * cp]) if titan or megatron else None,
        "cp_mode": "all_gather" if titan else pick(["ring", "a2a", "all_gather"]),
        "sequence_parallel": not flat and (titan or routed or pick([True, False])),
        "layers_per_stage": pick([None, [b - a for a, b in itertools.pairwise(cuts)]]),
        "recompute_layers": recompute,
        "recompute_modules": pick([[], modules.get(framework, [])]) if recompute == 0 else [],
        "overlap_dp": titan or framework == "mindformers" or pick([True, False]),
        "overlap_tp": megatron and pick([True, False]),
        "seq_len": pick([512, 1024]),
        "global_batch": dp * micro_batch * pp * pick([2, 4]),
        "precision": pick(["bf16", "bf16", "fp8" if titan or megatron else "fp16"]),
        "grad_dtype": "fp32" if titan or framework == "mindformers" else pick(["fp32", "bf16"]),
        "fused_cross_entropy": pick([True, False]),
        "optimizer_offload": framework != "mindspeed" and pick([False, False, True]),
    }
    for key in rng.sample(sorted(RARER), 2):
        settings |= {key: pick(RARER[key])}
    return complete(gather(name, settings | {"device": "h100", "framework": framework}))


def effective(plan):
    """The strategy, without the choices that have no effect in it."""
    s = checked_strategy(scenario_of(plan), plan.strategy)
    values = s.to_dict() | {"recompute_layers": s.recomputed(s.layers_per_stage)}
    values["zero_group"] = (s.zero and s.zero_group) or s.dp * s.cp
    idle = ["sequence_parallel", "overlap_tp"] * (s.tp == 1) + ["cp_mode"] * (s.cp == 1)
    return {key: value for key, value in values.items() if key not in idle}


def shape(model):
    values = model.to_dict() | {"name": "", "layer_pattern": model.layer_kinds(), "numerics": None}
    values["mlp_bias"] &= any("mlp" in kind for kind in model.layer_kinds())
    values |= {"kv_heads": 0, "head_dim": 0} if model.mla else {}
    return values | ({"mamba": values["mamba"] | {"chunk": 0}} if model.mamba else {})  # Megatron has no flag for it


def lost_numerics(written, read):
    """What the plan knew, and the reading does not. The reading knows more: the launcher's defaults."""
    ours, theirs = written.numerics.to_dict(), read.numerics.to_dict()
    for values in (ours, theirs):  # Megatron's GELU is either, by whether it is fused with a bias
        values["activation"] = values.get("activation", "").removesuffix("_tanh")
    return {key: (value, theirs.get(key)) for key, value in ours.items() if value and theirs.get(key) != value}


def differences(written, read):
    return {key: (value, read.get(key)) for key, value in (read | written).items() if read.get(key) != written.get(key)}


def job_of(plan):
    """The job, without the keys that have no effect in it, or that the framework decides whatever the plan says."""
    job = effective_job(scenario_of(plan))
    values = job.to_dict() | {"expandable_segments": None}  # exports turn it on, in the environment
    if plan.strategy.zero < 2:
        del values["meta_device_init"]
    if plan.strategy.zero == 0 or job.optimizer_offload:
        del values["fp8_param_gather"]  # it needs a sharded optimizer on the device
    if job.optimizer_offload or job.optimizer_dtype == "bf16" or job.precision == "fp8":
        del values["master_weights"]  # these decide whether the precision-aware optimizer keeps remainders
    if plan.framework == "torchtitan":
        del values["weight_offload"]  # its one switch for offload covers the weights too
        values["fused_activation"] = None  # the release decides
    if plan.framework == "deepspeed" and not calls_for_bf16_optimizer(job, plan.strategy.zero):
        del values["immediate_grad_update"]
    if plan.framework == "mindspeed":
        del values["loss_kernel"]  # its best is the native one
    if plan.model.numerics.activation not in (None, "silu") or not plan.model.gated_mlp:
        values["fused_activation"] = None  # the key is about SwiGLU
    return values


@pytest.mark.parametrize(
    "target",
    [
        "megatron",
        "megatron json",
        "megatron-bridge",
        "torchtitan-toml",
        "deepspeed",
        "mindformers",
        "mindspeed",
        "torchrun",
        "slurm",
    ],
)
def test_round_trip(target, tmp_path):
    rng, name, checked = random.Random(target), target.split()[0], 0
    path = tmp_path / f"exported.{'json' if 'json' in target else SUFFIX.get(name, 'sh')}"
    for _ in range(300):
        plan = draw(rng, FRAMEWORK.get(name, name))
        try:
            written = export(plan, name)
        except InputError:
            continue
        path.write_text(json.dumps(written.data) if "json" in target else written.text)
        known = plan.job.to_dict() | {"gpus": plan.cluster.gpus, "model": plan.model.to_dict()}
        read = complete(gather(path, {"device": "h100"} | {key: known.get(key) for key in NOT_CARRIED.get(target, [])}))
        assert differences(effective(plan), effective(read)) == {}
        assert differences(job_of(plan), job_of(read)) == {}
        assert (read.framework, read.cluster.gpus) == (plan.framework, plan.cluster.gpus)
        assert differences(shape(plan.model), shape(read.model)) == {}
        assert lost_numerics(plan.model, read.model) == {}
        assert not read.doubts
        assert not [note for note in read.notes if note.startswith("unknown")]
        if (checked := checked + 1) == 10:
            break
    assert checked == 10
