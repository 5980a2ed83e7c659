"""The frameworks' own code reads our exports, and must find in them the plan."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from planner.frameworks.export import export
from planner.frameworks.torchtitan.write_choices import BY_SIZES
from planner.inputs.loading import complete, gather
from simulator.errors import InputError

pytestmark = pytest.mark.heavy
HERE = Path(__file__).parent
legal_plans = runpy.run_path(str(HERE.parent / "planner/frameworks/random_plans.py"))["legal_plans"]


def ask(driver, requests, pythonpath=None):
    env = os.environ | ({"PYTHONPATH": str(pythonpath)} if pythonpath else {})
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [sys.executable, HERE / "drivers" / f"ask_{driver}.py"]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-2000:]
    answers = [line.removeprefix("verdict:") for line in done.stdout.splitlines() if line.startswith("verdict:")]
    assert len(answers) == len(requests)
    return list(map(json.loads, answers))


def planned_for_megatron(plan):
    """The plan under the names of Megatron's own settings."""
    model, job, s, kinds = plan.model, plan.job, plan.strategy, plan.model.layer_kinds()
    parts = kinds[0].count("+") + 1 if model.mamba else 1
    expected = {
        "stages": [size * parts for size in s.layers_per_stage],
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn_hidden,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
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
        "accumulate_allreduce_grads_in_fp32": job.grad_dtype == "fp32",
        "cross_entropy_loss_fusion": job.fused_cross_entropy,
        "optimizer_cpu_offload": job.optimizer_offload,
        "cpu_offloading": job.activation_offload,
        "cuda_graph_impl": "transformer_engine" if job.cuda_graphs else "none",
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


def test_megatron_accepts_what_the_rules_allow_and_builds_the_plan():
    cases = []
    for plan in legal_plans("megatron", 140):
        data = export(plan, "megatron").data
        for rank, own in enumerate(data.get("args_by_pipeline_rank", [[]])):
            ranks = [rank] if "args_by_pipeline_rank" in data else range(plan.strategy.pp)
            cases.append((plan, ranks, data | {"args": data["args"] + own, "blackwell": plan.cluster.device == "b200"}))
    assert sum(len(ranks) < plan.strategy.pp for plan, ranks, _ in cases) > 5
    for (plan, ranks, request), found in zip(cases, ask("megatron", [case[2] for case in cases]), strict=True):
        assert "error" not in found, (found["error"], request)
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
    data = export(legal_plans("megatron", 1)[0], "megatron").data
    (found,) = ask("megatron", [data | {"args": [*data["args"], "--num-query-groups", "5"], "blackwell": False}])
    assert "num_query_groups" in found["error"]


def test_deepspeed_reads_the_plan():
    plans = legal_plans("deepspeed", 40)
    requests = [
        {"world_size": plan.cluster.gpus, "config": json.loads(export(plan, "deepspeed").text)} for plan in plans
    ]
    for plan, found in zip(plans, ask("deepspeed", requests), strict=True):
        planned = plan.job.to_dict() | plan.strategy.to_dict()
        assert found == {key: planned.get(key) for key in found}


def torchtitan_plans(count):
    names = ["llama3-8b", "qwen3-8b", "qwen3-30b-a3b", "deepseek-v2-lite", "gpt-oss-20b"]
    return legal_plans("torchtitan", count, models={name: name for name in names})


def written(plans, target, folder, suffix):
    requests = []
    for index, plan in enumerate(plans):
        path = folder / f"plan_{index}{suffix}"
        path.write_text(export(plan, target).text)
        requests.append({"path": str(path), "world_size": plan.cluster.gpus})
    return requests


def layer_counts(stages):
    return tuple(sum(name.startswith("layers.") for name in stage) for stage in stages)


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
        if s.layers_per_stage:
            assert (found["remat"] == "FullActivationRematConfig") == any(s.recomputed(s.layers_per_stage))


def test_every_flavor_has_the_sizes_that_we_list(tmp_path):
    plans = []
    for (layers, hidden, heads, width, experts, vocab), flavor in BY_SIZES.items():
        model = {
            "layers": layers,
            "hidden": hidden,
            "heads": heads,
            "head_dim": 128,
            "ffn_hidden": width,
            "vocab": vocab,
        }
        model["moe"] = {"experts": experts, "top_k": 2, "expert_ffn_hidden": width} if experts else None
        model["kv_heads"] = 4 if experts and flavor.family == "qwen3" else 8
        if flavor.family == "deepseek_v3":
            model["mla"] = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        plans.append(complete(gather({"model": model}, {"device": "h100", "gpus": 8, "zero": 3})))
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


def test_torchtitan_0_2_2_parses_the_toml(tmp_path):
    plans = []
    for index, plan in enumerate(torchtitan_plans(90)):
        plan = plan.replace(job=plan.job.replace(precision="fp8" if index % 3 == 0 else "bf16"))
        try:
            export(plan, "torchtitan-toml")
            plans.append(plan)
        except InputError as error:
            assert "0.2.2" in str(error)
    assert len(plans) > 20
    requests = written(plans, "torchtitan-toml", tmp_path, ".toml")
    for plan, found in zip(plans, ask("torchtitan_toml", requests, Path(sys.prefix, "torchtitan-0.2.2")), strict=True):
        assert "error" not in found, (found["error"], plan.strategy)
        assert holds(found, export(plan, "torchtitan-toml").data)
        s, stages = plan.strategy, found["parallelism"]["module_fqns_per_model_part"]
        assert s.pp == 1 or layer_counts(stages) == s.layers_per_stage
