"""The frameworks' own code reads our exports, and must find in them the plan."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from planner import catalog
from planner.frameworks.export import checked, export, job_refusals
from planner.frameworks.torchtitan.flavors import FLAVORS
from planner.frameworks.torchtitan.short_run import recipe_start
from planner.inputs.loading import complete, gather
from planner.scenarios import priced, scenario_of

pytestmark = pytest.mark.heavy
HERE = Path(__file__).parent
legal_plans = runpy.run_path(str(HERE.parent / "planner/frameworks/random_plans.py"))["legal_plans"]
tiny = runpy.run_path(str(HERE / "tiny_models.py"))

GRAPHS = {"layers": "transformer_engine", "step": "full_iteration"}
MEGATRONS = {"0.19.2": "megatron-core-0.19", "0.20.1": "megatron-core-0.20", "0.21.0": "megatron-core"}


def ask(driver, requests, *packages):
    return tiny["ask"](f"ask_{driver}", requests, *packages)


def planned_for_megatron(plan):
    """The plan under the names of Megatron's own settings."""
    model, job, s, kinds = plan.model, plan.job, plan.strategy, plan.model.layer_kinds()
    parts = kinds[0].count("+") + 1 if model.mamba else 1
    expected = {
        "stages": [size * parts for size in s.layers_per_stage],
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn_hidden,
        "num_attention_heads": model.heads,
        "num_query_groups": model.heads if model.mla else model.kv_heads,
        "vocab_size": model.vocab,
        "gated_linear_unit": model.gated_mlp,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "add_bias_linear": model.attention_out_bias,
        "add_qkv_bias": model.qkv_bias,
        "hidden_dropout": 0.1 if model.dropout else 0,
        "attention_output_gate": model.attention_gate,
        "window_size": [model.sliding_window - 1, 0] if model.sliding_window else None,
        "mtp_num_layers": model.mtp_layers or None,
        "seq_length": job.seq_len,
        "global_batch_size": job.global_batch,
        "fp16": job.precision == "fp16",
        "accumulate_allreduce_grads_in_fp32": job.grad_dtype == "fp32" and job.precision != "fp32",
        "bf16": job.precision in ("bf16", "fp8", "nvfp4"),
        "fp4": "e2m1" if job.precision == "nvfp4" else None,
        "optimizer": job.optimizer,
        "create_attention_mask_in_dataloader": False,
        "init_model_with_meta_device": s.zero > 1,
        "cross_entropy_loss_fusion": job.fused_cross_entropy,
        "optimizer_cpu_offload": job.optimizer_offload,
        "cpu_offloading": job.activation_offload,
        "cuda_graph_impl": GRAPHS[job.cuda_graph_scope] if job.cuda_graphs else "none",
        "moe_router_force_load_balancing": False,
        "moe_expert_capacity_factor": None,
        "tensor_model_parallel_size": s.tp,
        "pipeline_model_parallel_size": s.pp,
        "context_parallel_size": s.cp,
        "data_parallel_size": s.dp,
        "micro_batch_size": s.micro_batch,
        "sequence_parallel": s.sequence_parallel and s.tp > 1,
        "use_distributed_optimizer": s.zero > 0,
        "use_megatron_fsdp": s.zero > 1,
        "num_distributed_optimizer_instances": s.dp * s.cp // ((s.zero and s.zero_group) or s.dp * s.cp),
        "overlap_grad_reduce": s.overlap_dp,
        "tp_comm_overlap": s.overlap_tp and s.tp > 1,
        "overlap_moe_expert_parallel_comm": s.overlap_ep,
    }
    if job.optimizer == "muon":  # it has a sharded optimizer of its own, and the releases record that differently
        del expected["use_distributed_optimizer"]
    if job.precision == "fp8":
        expected["fp8_recipe"] = job.fp8_recipe
    if moe := model.moe:
        expected |= {"num_moe_experts": moe.experts, "moe_router_topk": moe.top_k}
        expected |= {"expert_model_parallel_size": s.ep, "expert_tensor_parallel_size": s.etp}
    if model.mla:
        expected |= {"kv_lora_rank": model.mla.kv_lora_rank, "q_lora_rank": model.mla.q_lora_rank or None}
    masks = {"moe_layer_freq": "moe", "window_attn_skip_freq": "window", "linear_attention_freq": "linear"}
    for name, part in masks.items() if not model.mamba else ():
        if len(set(mask := [int(part in kind.split("+")) for kind in kinds])) == 2:
            expected[name] = mask
    return expected


def test_the_defaults_that_an_export_warns_of_are_megatrons():
    sizes = {"layers": 2, "hidden": 512, "ffn_hidden": 1024, "heads": 8, "vocab": 1024, "dropout": True}
    model = sizes | {"moe": {"experts": 4, "top_k": 2, "expert_ffn_hidden": 256}}
    exported = export(complete(gather(model, {"device": "h100", "gpus": 8, "tp": 1})), "megatron")
    stated = dict(re.findall(r"\((--[a-z-]+), by default ([^)]+)\)", " ".join(exported.warnings)))
    explicit = exported.data["args"] + [word for pair in stated.items() for word in pair]
    requests = [exported.data | {"args": args, "blackwell": False} for args in (exported.data["args"], explicit)]
    silent, spelt = ask("megatron", requests)
    assert len(stated) == 6 and "error" not in silent and "error" not in spelt
    for flag in stated:
        name = flag[2:].replace("-", "_").replace("norm_epsilon", "layernorm_epsilon")
        assert spelt[name] in (silent[name], [silent[name]]), flag


@pytest.mark.parametrize("version", MEGATRONS)
def test_megatron_accepts_what_the_rules_allow_and_builds_the_plan(version):
    plans = legal_plans("megatron", 140, version=version)
    settings = {"device": "h100", "gpus": 8, "tp": 1, "framework_version": version}
    presets = [complete(gather(preset, settings)) for preset in catalog.names("models")]
    plans += [priced(plan) for plan in presets if not job_refusals(scenario_of(plan))]
    quantised = {"precision": "fp8", "fp8_recipe": "blockwise", "ep": 8, "moe_dispatcher": "deepep"}
    for rare in (quantised, {"optimizer": "muon"}, quantised | {"optimizer": "muon"}):
        plans.append(priced(complete(gather("qwen3-30b-a3b", settings | rare))))
    assert len(plans) >= 140 + 30
    cases = []
    for plan in plans:
        data = export(plan, "megatron").data
        for rank, own in enumerate(data.get("args_by_pipeline_rank", [[]])):
            ranks = [rank] if "args_by_pipeline_rank" in data else range(plan.strategy.pp)
            cases.append((plan, ranks, data | {"args": data["args"] + own, "blackwell": plan.cluster.device == "b200"}))
    assert sum(len(ranks) < plan.strategy.pp for plan, ranks, _ in cases) > 5
    answers = ask("megatron", [request for *_, request in cases], MEGATRONS[version])
    assert {found["error"] for found in answers if "error" in found} == set()
    for (plan, ranks, request), found in zip(cases, answers, strict=True):
        s, expected = plan.strategy, planned_for_megatron(plan)
        assert {key: found[key] for key in expected} == expected, request
        full, parts = found["recompute_granularity"] == "full", sum(found["stages"]) // plan.model.layers
        for stage in (stage for stage in range(s.stages) if stage % s.pp in ranks):
            size, wanted = s.layers_per_stage[stage], s.recomputed(s.layers_per_stage)[stage]
            most = (
                0
                if not full
                else size
                if found["recompute_method"] == "uniform"
                else found["recompute_num_layers"] / parts
            )
            assert min(size, most) == wanted, request
            if wanted < size:
                selective = found["recompute_granularity"] == "selective"
                assert tuple(found["recompute_modules"] if selective else ()) == s.recompute_modules, request


def test_megatron_refuses_a_broken_export():
    data = export(complete(gather("llama3-8b", {"device": "h100", "gpus": 8, "tp": 2})), "megatron").data
    (found,) = ask("megatron", [data | {"args": [*data["args"], "--num-query-groups", "5"], "blackwell": False}])
    assert "num_query_groups" in found["error"]


def test_deepspeed_reads_the_plan():
    plans = legal_plans("deepspeed", 40)
    requests = [
        {"world_size": plan.cluster.gpus, "config": json.loads(export(plan, "deepspeed").text)} for plan in plans
    ]
    for plan, found in zip(plans, ask("deepspeed", requests), strict=True):
        planned = plan.job.to_dict() | plan.strategy.to_dict()
        if plan.job.precision == "fp32":  # which has no key for its gradients
            planned["grad_dtype"] = found["grad_dtype"]
        assert found == {key: planned.get(key) for key in found}


def torchtitan_plans(count, version=None):
    names = ["llama3-8b", "qwen3-8b", "qwen3-30b-a3b", "deepseek-v2-lite", "gpt-oss-20b"]
    return legal_plans("torchtitan", count, models={name: name for name in names}, version=version)


def written(plans, target, folder, suffix):
    requests = []
    for index, plan in enumerate(plans):
        path = folder / f"plan_{index}{suffix}"
        path.write_text(export(plan, target).text)
        requests.append({"path": str(path), "world_size": plan.cluster.gpus})
    return requests


def layer_counts(stages):
    return tuple(sum(name.startswith("layers.") for name in stage) for stage in stages)


def numerics_for_torchtitan(model):
    values = model.numerics.to_dict()
    values["rotary_scaling"] = {"llama3": "llama", "yarn": "yarn", None: "none"}[
        values.get("rotary_scaling", {}).get("kind")
    ]
    if model.moe:
        values["router_score"] = f"{values['router_score'].title()}.Config"
    keys = "rotary_base rotary_scaling norm_epsilon router_score router_normalized router_loss_weight mtp_loss_weight"
    return {key: [values[key]] if key in values else [] for key in keys.split()}


def test_torchtitan_builds_the_recipe(tmp_path):
    plans = torchtitan_plans(40)
    savers = {"lora_rank": 8, "optimizer_dtype": "bf16", "cross_entropy_chunks": 4, "cuda_graphs": True}
    fsdp = {"device": "h100", "gpus": 16, "zero": 3}
    plans += [
        complete(gather("llama3-8b", fsdp | {"cp": 2, "cp_mode": "all_gather", key: savers[key]})) for key in savers
    ]
    plans += [complete(gather("qwen3-30b-a3b", fsdp | {"ep": 8, "moe_dispatcher": "deepep", "lora_rank": 8}))]
    plans += [
        complete(
            gather("deepseek-v3", {"device": "h100", "gpus": 64, "ep": 8, "zero": 3, "moe_dispatcher": "hybridep"})
        )
    ]
    for plan, found in zip(plans, ask("torchtitan", written(plans, "torchtitan", tmp_path, ".py")), strict=True):
        s = plan.strategy
        assert "error" not in found, (found["error"], plan.model.name, s)
        assert found["degrees"] == {name: getattr(s, name) for name in found["degrees"]}
        assert (found["layers"], found["hidden"]) == (plan.model.layers, plan.model.hidden)
        assert (found["micro_batch"], found["global_batch"]) == (s.micro_batch, plan.job.global_batch)
        assert s.pp == 1 or layer_counts(found["stages"]) == s.layers_per_stage
        assert found["numerics"] == numerics_for_torchtitan(plan.model), plan.model.name
        assert found["cp_modes"] == ([s.cp_mode] if s.cp > 1 else [])
        if s.layers_per_stage:
            assert (found["remat"] == "FullActivationRematConfig") == any(s.recomputed(s.layers_per_stage))


def test_every_flavor_has_the_sizes_that_we_list(tmp_path):
    settings = {"device": "h100", "gpus": 8, "zero": 3}
    plans = [complete(gather({"model": flavor.model()}, settings)) for flavor in FLAVORS if flavor.assets]
    for plan, found in zip(plans, ask("torchtitan", written(plans, "torchtitan", tmp_path, ".py")), strict=True):
        assert [found.get(key, found) for key in ("layers", "hidden", "vocab")] == [
            plan.model.layers,
            plan.model.hidden,
            plan.model.vocab,
        ]


def holds(found, expected):
    if isinstance(expected, dict):
        return all(holds(found[key], value) for key, value in expected.items())
    return found == expected


def test_torchtitan_takes_a_trials_recipe_as_a_short_run(tmp_path):
    plan = complete(gather("llama3-8b", {"framework": "torchtitan", "device": "h100", "gpus": 8, "zero": 3}))
    run, _ = checked(plan, "torchtitan", None)
    subprocess.run(["bash", "-c", recipe_start(run, steps=7).setup], cwd=tmp_path, check=True)
    (found,) = ask("torchtitan", [{"path": str(tmp_path / "planner_trial.py"), "config": "trial", "world_size": 8}])
    assert (found.get("steps"), found.get("log_freq")) == (7, 1), found


def test_torchtitan_0_2_2_parses_the_toml(tmp_path):
    plans = torchtitan_plans(30, "0.2.2")
    has_fp8 = [plan for plan in plans if not plan.model.moe or plan.strategy.pp * plan.strategy.cp == 1]
    plans += [plan.replace(job=plan.job.replace(precision="fp8")) for plan in has_fp8[:10]]
    requests = written(plans, "torchtitan-toml", tmp_path, ".toml")
    for plan, found in zip(plans, ask("torchtitan_toml", requests, "torchtitan-0.2.2"), strict=True):
        assert "error" not in found, (found["error"], plan.strategy)
        assert holds(found, export(plan, "torchtitan-toml").data)
        s, stages = plan.strategy, found["parallelism"]["module_fqns_per_model_part"]
        assert s.pp == 1 or layer_counts(stages) == s.layers_per_stage


MINDFORMERS = [
    ("qwen3-32b", "qwen3/pretrain_qwen3_32b_4k.yaml", {"tp": 4, "pp": 4, "layers_per_stage": [15, 17, 17, 15]}),
    ("qwen3-32b", "qwen3/pretrain_qwen3_32b_4k.yaml", {"tp": 8, "seq_len": 1024}),
    ("qwen3-30b-a3b", "qwen3_moe/pretrain_qwen3_30b_a3b_4k.yaml", {"tp": 2, "ep": 4, "pp": 2, "vpp": 2}),
    ("deepseek-v3", "deepseek3/pretrain_deepseek3_671b.yaml", {"tp": 2, "ep": 8, "pp": 4, "vpp": 2}),
]


def test_mindformers_derives_the_plan_from_the_overlay(tmp_path):
    settings = {"framework": "mindformers", "device": "910b", "gpus": 64}
    plans = [priced(complete(gather(preset, settings | own))) for preset, _, own in MINDFORMERS]
    requests = written(plans, "mindformers", tmp_path, ".yaml")
    requests = [request | {"base": base} for request, (_, base, _) in zip(requests, MINDFORMERS, strict=True)]
    for plan, found in zip(plans, ask("mindformers", requests, "mindformers", "mindspore"), strict=True):
        assert "error" not in found, found["error"]
        s, numerics = plan.strategy, plan.model.numerics
        expected = {
            "stages": list(s.layers_per_stage),
            "data_parallel_size": s.dp,
            "tensor_model_parallel_size": s.tp,
            "dataset_strategy": [[s.dp, 1]] * 4,
            "hidden_act": "fusedswiglu",
            "use_attn_mask_compression": plan.job.seq_len >= 2048,
            "fp32_residual_connection": False,
            "rotary_base": numerics.rotary_base,
            "layernorm_epsilon": numerics.norm_epsilon,
        }
        if plan.model.moe:
            expected |= {
                "moe_router_score_function": numerics.router_score,
                "norm_topk_prob": numerics.router_normalized,
                "moe_router_topk_scaling_factor": numerics.router_scale or 1,
                "moe_aux_loss_coeff": numerics.router_loss_weight,
                "moe_router_num_groups": plan.model.moe.groups,
            }
        if plan.model.mla:
            expected |= {"position_embedding_type": "yarn", "rotary_scaling_factor": 40, "mscale_all_dim": 1}
        assert {key: found[key] for key in expected} == expected
