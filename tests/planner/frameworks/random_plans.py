"""Seeded random plans that a framework's rules let through. Tests load this file with runpy."""

import random

from planner.frameworks.export import job_refusals
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from searchspaces.rules import objections, rules_of
from simulator.errors import InputError
from simulator.soundness import checked_strategy

DENSE = {"layers": 12, "hidden": 2048, "ffn_hidden": 6144, "heads": 16, "kv_heads": 4, "vocab": 50257}
MOE = {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024}
MLA = {"q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
BIASES = {"qkv_bias": True, "attention_out_bias": True, "mlp_bias": True}
PLAIN = {
    "llama": DENSE,
    "qwen": DENSE | {"qkv_bias": True, "qk_norm": "head", "tied_embeddings": True, "layers": 13},
    "gpt": DENSE
    | BIASES
    | {"kv_heads": 16, "gated_mlp": False, "norm": "layernorm", "dropout": True, "learned_positions": 4096},
    "mixtral": DENSE | {"moe": MOE},
    "switch": DENSE | {"moe": MOE | {"top_k": 1}, "dropout": True},
    "deepseek": DENSE
    | {"kv_heads": 16, "mla": MLA, "moe": MOE | {"dense_layers": 2, "shared_ffn_hidden": 1024}, "mtp_layers": 1},
    "two-mtp": DENSE | {"kv_heads": 16, "mla": MLA | {"q_lora_rank": 0}, "moe": MOE, "mtp_layers": 2},
    "alternating": DENSE | {"moe": MOE, "layer_pattern": ["attention+mlp", "attention+moe"]},
}
MAMBA = {"mamba": {"heads": 32, "head_dim": 64, "state_dim": 128, "groups": 8}}
NEWER = {
    "mistral": DENSE | {"sliding_window": 512},
    "oss": DENSE
    | BIASES
    | {"moe": MOE | {"bias": True}, "attention_sinks": True, "sliding_window": 128}
    | {"layer_pattern": ["window+moe", "attention+moe"]},
    "next": DENSE
    | {"moe": MOE | {"shared_ffn_hidden": 512, "shared_gate": True}, "attention_gate": True}
    | {"linear_attention": {"key_heads": 8, "value_heads": 16, "key_head_dim": 128, "value_head_dim": 128}}
    | {"layer_pattern": ["linear+moe"] * 3 + ["attention+moe"]},
    "nemotron": DENSE | MAMBA | {"gated_mlp": False, "layer_pattern": ["mamba", "mlp", "mamba", "attention", "mlp"]},
    "nano": DENSE | MAMBA | {"moe": MOE, "mtp_layers": 1, "layer_pattern": ["mamba", "attention", "moe"]},
    "jamba": DENSE | MAMBA | {"moe": MOE, "layer_pattern": ["mamba+mlp", "attention+moe"]},
}
# Job keys that each framework's export carries; the first value of each is the most likely.
JOBS = {
    "megatron": {
        "precision": ["bf16", "bf16", "fp8", "fp8", "fp8", "fp16", "fp32", "nvfp4"],
        "fp8_recipe": ["tensorwise", "delayed", "blockwise", "mxfp8", "mxfp8"],
        "attention": ["flash", "flash", "unfused"],
        "grad_dtype": ["fp32", "bf16"],
        "fused_cross_entropy": [True, False],
        "moe_routing": ["dropless", "balanced"],
        "moe_dispatcher": ["alltoall", "deepep", "hybridep"],
        "cuda_graphs": [False, True],
        "cuda_graph_scope": ["layers", "step"],
        "attention_kernel": [None, None, "flash2", "flash3", "cudnn"],
        "loss_kernel": ["best", "native"],
        "document_tokens": [None, None, None, 512],
        "optimizer": ["adam", "adam", "muon"],
        "master_weights": ["fp32", "fp32", "remainders"],
        "fp8_param_gather": [True, True, False],
        "fused_activation": [None, None, False],
        "fsdp_double_buffer": [False, True],
        "optimizer_dtype": ["fp32", "fp32", "bf16"],
        "optimizer_offload": [False, False, True],
        "activation_offload": [False, False, True],
    },
    "deepspeed": {
        "precision": ["bf16", "bf16", "fp16", "fp32"],
        "grad_dtype": ["fp32", "bf16"],
        "optimizer_offload": [False, True],
        "moe_dispatcher": ["alltoall", "deepep"],
    },
    "torchtitan": {
        "fused_cross_entropy": [True, False],
        "compile": [True, False],
        "optimizer_offload": [False, True],
        "moe_dispatcher": ["alltoall", "deepep"],
    },
    "mindspeed": {"precision": ["bf16", "fp16"], "grad_dtype": ["fp32", "bf16"]},
    "mindformers": {"precision": ["bf16", "fp16"], "optimizer_offload": [False, True]},
}


def _split(rng, layers, stages):
    if rng.random() < 0.3:
        return None
    cuts = sorted(rng.randint(0, layers) for _ in range(stages - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, layers], strict=True)]


def _strategy(rng, rules, model, gpus, pp):
    def degree(name, values):
        return rng.choice(values) if name in rules.degrees else 1

    tp, cp = degree("tp", [1, 1, 2, 4, 8]), degree("cp", [1, 1, 2])
    schedule = rng.choice(rules.schedules) if pp > 1 else "1f1b"
    vpp = {"interleaved": rng.choice([1, 2, 3]), "zbv": 2, "dualpipev": 2}.get(schedule, 1)
    by_rank = [rng.choice([0, 1, 2, 3]) for _ in range(pp)]
    return {
        "tp": tp,
        "pp": pp,
        "cp": cp,
        "vpp": vpp,
        "schedule": schedule,
        "ep": degree("ep", [1, 2, 4, 8]) if model.moe else 1,
        "etp": degree("etp", [1, 1, 2]) if model.moe else 1,
        "micro_batch": rng.choice([1, 2]),
        "sequence_parallel": rng.random() < 0.8,
        "cp_mode": rng.choice(rules.cp_modes),
        "zero": rng.choice(rules.zeros),
        "zero_group": rng.choice([None, None, None, 2, 4]),
        "layers_per_stage": _split(rng, model.layers, pp * vpp),
        "recompute_layers": rng.choice([0, 0, 0, 1, 2, "all", by_rank * vpp, rng.choices([0, 1, 2], k=pp * vpp)]),
        "recompute_modules": rng.sample(rules.modules, min(len(rules.modules), rng.choice([0, 0, 1, 2]))),
        "overlap_dp": rng.random() < 0.8,
        "overlap_tp": rng.random() < 0.4,
        "overlap_ep": bool(model.moe) and "ep" in rules.overlaps and rng.random() < 0.5,
        "dp": gpus // (tp * pp * cp),
    }


def legal_plans(framework, count, seed=0, models=None, version=None):
    """Each model in turn, with a random job and a random strategy that raises no objection."""
    rng, plans = random.Random(seed), []
    models = dict(models or (PLAIN | NEWER if framework == "megatron" else PLAIN))
    if framework == "mindspeed":
        del models["alternating"]  # its dense layers can only come first
    models = list(models.values())
    while len(plans) < count:
        job = {key: rng.choice(values) for key, values in JOBS[framework].items()}
        device = "b200" if job.get("fp8_recipe") == "mxfp8" or job.get("precision") == "nvfp4" else "h100"
        given = {
            "framework": framework,
            "framework_version": version,
            "model": models[len(plans) % len(models)],
            "cluster": {"device": device, "gpus": 96},
            "job": {"seq_len": 2048, "global_batch": 1152, **job},
            "strategy": {"tp": 1},
        }
        plan = complete(gather(given, {}))
        scenario = scenario_of(plan)
        if job_refusals(scenario):
            continue
        # Drawn once, or the retries would favour plans without a pipeline.
        pp = rng.choice([1, 1, 2, 3, 4]) if "pp" in rules_of(framework).degrees else 1
        for _ in range(200):
            try:
                strategy = checked_strategy(
                    scenario, plan.strategy.parse(_strategy(rng, rules_of(framework), plan.model, 96, pp))
                )
            except InputError:
                continue
            if not objections(scenario, strategy):
                plans.append(plan.replace(strategy=strategy))
                break
    return plans
