"""Exporting a plan and reading it back gives the same plan, as far as the format carries it."""

import itertools
import json
import random

import pytest

from planner.frameworks.export import export
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.soundness import settle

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
    "deepspeed": ["gpus", "model", "seq_len", "attention", "fused_cross_entropy"],
    "mindformers": ["model", "fused_cross_entropy"],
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
    return complete(gather(name, settings | {"device": "h100", "framework": framework}))


def effective(plan):
    """The strategy, without the choices that have no effect in it."""
    s = settle(scenario_of(plan), plan.strategy)
    values = s.to_dict() | {"recompute_layers": s.recomputed(s.layers_per_stage)}
    values["zero_group"] = (s.zero and s.zero_group) or s.dp * s.cp
    idle = ["sequence_parallel", "overlap_tp"] * (s.tp == 1) + ["cp_mode"] * (s.cp == 1)
    return {key: value for key, value in values.items() if key not in idle}


def shape(model):
    values = model.to_dict() | {"name": "", "layer_pattern": model.layer_kinds()}
    values["mlp_bias"] &= any("mlp" in kind for kind in model.layer_kinds())
    values |= {"kv_heads": 0, "head_dim": 0} if model.mla else {}
    return values | ({"mamba": values["mamba"] | {"chunk": 0}} if model.mamba else {})  # Megatron has no flag for it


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
        read = complete(gather(path, {"device": "h100"} | {key: known[key] for key in NOT_CARRIED.get(target, [])}))
        assert effective(read) == effective(plan), written.text
        assert (read.job, read.framework, read.cluster.gpus) == (plan.job, plan.framework, plan.cluster.gpus), (
            written.text
        )
        assert shape(read.model) == shape(plan.model), written.text
        if (checked := checked + 1) == 10:
            break
    assert checked == 10
