import ast
import json
import re
import subprocess
import tomllib

import pytest
import yaml

from planner.frameworks.export import TARGETS, export
from simulator.errors import InputError

PRETRAINING_TARGETS = [name for name in TARGETS if not name.startswith(("accelerate", "transformers"))]
MOE = {"moe": {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024}}
NASTY = "x'\"$(touch hit)`touch hit`\ntouch hit\r\u2028\x00 # coding: utf-7 \\\nEND_OF_FILE\n${oc.env:HOME} é"


def value(args, flag):
    return args[args.index(flag) + 1] if flag in args else None


def megatron_stages(args):
    """The layout language, as Megatron documents it."""
    layout = value(args, "--pipeline-model-parallel-layout")
    if layout is None:
        stages = int(value(args, "--pipeline-model-parallel-size"))
        stages *= int(value(args, "--num-virtual-stages-per-pipeline-rank") or 1)
        return ["t" * (int(value(args, "--num-layers")) // stages)] * stages
    for pattern in (r"(\w)\*(\d+)", r"\(([^)]*)\)\*(\d+)"):
        layout = re.sub(pattern, lambda found: found[1] * int(found[2]), layout)
    return layout.split("|")


def built_layers(exported, target, layers, pp, vpp):
    """Each stage's layers, by the target's own arithmetic."""
    data = exported.data
    if target == "megatron":
        return [stage.count("t") for stage in megatron_stages(data["args"])]
    if target == "megatron-bridge":
        layout = yaml.safe_load(exported.text)["model"]["pipeline_model_parallel_layout"]
        return [stage.count("t") for stage in megatron_stages(["--pipeline-model-parallel-layout", layout])]
    if target == "mindspeed" and vpp == 1:
        return list(map(int, value(data["args"], "--num-layer-list").split(",")))
    if target == "mindspeed":
        by_rank = json.loads(value(data["args"], "--pipeline-num-transformer-layers"))
        return [by_rank[rank][chunk] for chunk in range(vpp) for rank in range(pp)]
    if target == "mindformers":
        offset = yaml.safe_load(exported.text)["model"]["model_config"]["offset"]
        return [layers // (pp * vpp) + own for row in (offset if vpp > 1 else [offset]) for own in row]
    names = re.findall(r"layers\.(\d+)", exported.text)
    assert list(map(int, names)) == list(range(layers))
    return [line.count("layers.") for line in exported.text.splitlines() if '"layers.' in line]


@pytest.mark.parametrize(
    "target", ["megatron", "megatron-bridge", "mindspeed", "mindformers", "torchtitan", "torchtitan-toml"]
)
def test_every_layer_is_present(make_plan, target):
    for layers in (46, 61, 94):
        for pp, vpp in ((4, 1), (8, 1), (4, 2)):
            plan = make_plan({"layers": layers}, pp=pp, vpp=vpp, zero=3 if "titan" in target else 1)
            built = built_layers(export(plan, target), target, layers, pp, vpp)
            assert (len(built), sum(built), max(built) - min(built)) == (pp * vpp, layers, 1)


def test_a_layout_has_its_ends_and_may_have_empty_stages(make_plan):
    plan = make_plan({"mtp_layers": 1}, pp=4, vpp=2, layers_per_stage=[0, 6, 6, 6, 1, 0, 13, 0])
    stages = megatron_stages(export(plan, "megatron").data["args"])
    assert stages == ["E", *["t" * 6] * 3, "t", "", "t" * 13, "mL"]


@pytest.mark.parametrize("target", ["megatron", "mindspeed"])
def test_no_stage_flags_without_a_pipeline_and_etp_is_explicit(make_plan, target):
    args = export(make_plan(MOE | {"layers": 61}, tp=2, ep=4), target).data["args"]
    assert [flag for flag in args if re.search("pipeline|layer-list", flag)] == ["--pipeline-model-parallel-size"]
    assert value(args, "--expert-tensor-parallel-size") == "1"


def test_megatron_json_has_per_rank_flags_only_when_ranks_differ(make_plan):
    shared = export(make_plan(pp=2, layers_per_stage=[30, 2], recompute_layers=[5, 2]), "megatron").data
    assert set(shared) == {"world_size", "args", "env"}
    assert value(shared["args"], "--recompute-num-layers") == "5"
    exported = export(make_plan(pp=2, recompute_layers=[16, 0], recompute_modules=["mlp"]), "megatron")
    assert not any(flag.startswith("--recompute") for flag in exported.data["args"])
    assert list(map(" ".join, exported.data["args_by_pipeline_rank"])) == [
        "--recompute-granularity full --recompute-method block --recompute-num-layers 16",
        "--recompute-granularity selective --recompute-modules mlp",
    ]
    assert any("planner launch" in warning for warning in exported.warnings)


@pytest.mark.parametrize(
    ("settings", "connections"),
    [({"tp": 2}, "1"), ({"cp": 2}, "1"), ({}, None), ({"tp": 2, "device": "b200"}, "32"), ({"tp": 2, "zero": 3}, "32")],
)
def test_the_environment_follows_megatrons_checks(make_plan, settings, connections):
    assert export(make_plan(**settings), "megatron").data["env"].get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


@pytest.mark.parametrize("target", PRETRAINING_TARGETS)
def test_balanced_routing_is_never_forced(make_plan, target):
    exported = export(make_plan(MOE, ep=2, moe_routing="balanced", zero=3 if "titan" in target else 1), target)
    assert not re.search(r"force.load.balanc\w+\b(?!: false)|capacity.factor(?!: null)", exported.text)
    assert any("evenly loaded experts" in warning for warning in exported.warnings)


def test_mindformers_recomputes_by_stage_and_chunk(make_plan):
    plan = make_plan(pp=2, vpp=2, recompute_layers=[3, 2, 1, 0], recompute_modules=["core_attn"])
    config = yaml.safe_load(export(plan, "mindformers").text)
    assert config["recompute_config"]["recompute"] == [[3, 2], [1, 0]]
    assert config["recompute_config"]["select_recompute"] == [r"self_attention\.core_attention"]
    assert config["parallel"]["pipeline_config"]["pipeline_interleave"] is True


@pytest.mark.parametrize("pp", [1, 2])
def test_batches_multiply_out(make_plan, pp):
    plan = make_plan(pp=pp, micro_batch=2)
    mind = export(plan, "mindformers").data
    assert (
        mind["runner_config"]["batch_size"]
        * mind["parallel_config"]["data_parallel"]
        * (
            mind["parallel_config"]["micro_batch_num"]
            if pp > 1
            else mind["runner_config"]["gradient_accumulation_steps"]
        )
    ) == 64
    titan = tomllib.loads(export(make_plan(pp=pp, micro_batch=2, zero=3), "torchtitan-toml").text)
    assert titan["training"]["local_batch_size"] == (2 if pp == 1 else 64 // 8)


@pytest.mark.parametrize(
    ("target", "shape", "settings", "reason"),
    [
        ("torchtitan", {}, {"tp": 16, "zero": 3}, "tp 16 does not divide the 8 KV heads"),
        ("torchtitan", {"tied_embeddings": True}, {"pp": 2, "zero": 3}, "tied embeddings"),
        ("torchtitan", {}, {"precision": "fp8", "zero": 3}, "torchtitan-toml has tensorwise"),
        ("torchtitan-toml", {}, {"tp": 2, "overlap_tp": True, "zero": 3}, "needs --compile"),
        ("deepspeed", {}, {"pp": 2}, "has no pp"),
        ("megatron", {"post_norms": True}, {}, "model.post_norms"),
        ("megatron", {"mlp_bias": True}, {}, "one switch sets"),
        ("megatron", {"learned_positions": 1024}, {}, "exceeds the model's 1024 learned positions"),
        ("megatron", {}, {"lora_rank": 8}, "job.lora_rank"),
        ("megatron", {}, {"precision": "fp8", "fp8_recipe": "mxfp8"}, "needs Blackwell"),
        ("megatron", {}, {"pp": 2, "vpp": 2, "recompute_layers": [1, 1, 2, 1]}, "share one count"),
        ("megatron-bridge", {}, {"pp": 2, "recompute_layers": [2, 1]}, "one recompute setting"),
        ("slurm", {}, {"framework": "mindformers"}, "does not run under torchrun"),
        ("megatrn", {}, {}, "did you mean 'megatron'"),
        ("fsdp", {}, {}, "give --to"),
    ],
)
def test_refusals_name_their_reason(make_plan, target, shape, settings, reason):
    with pytest.raises(InputError, match=reason):
        export(make_plan(shape, **settings), target)


@pytest.mark.parametrize("framework", ["megatron", "mindspeed", "mindformers", "torchtitan", "deepspeed"])
def test_what_the_rules_allow_exports(legal_plans, framework):
    for plan in legal_plans(framework, 42, seed=1):
        assert export(plan, framework).text


def test_warnings(make_plan):
    assert "figures are for megatron" in export(make_plan(tp=2), "mindspeed").warnings[0]
    assert "does not fit" in export(make_plan(zero=0), "megatron").warnings[0]


@pytest.mark.parametrize("target", ["megatron-bridge", "mindformers", "torchtitan", "torchtitan-toml", "deepspeed"])
def test_a_name_stays_text_in_configs(make_plan, target):
    parse = {"torchtitan": lambda text: ast.dump(ast.parse(text.encode())), "torchtitan-toml": tomllib.loads}
    zero = 3 if "titan" in target else 1
    plain, nasty = (export(make_plan({"name": name}, zero=zero), target).text for name in ("plain", NASTY))
    assert parse.get(target, yaml.safe_load)(nasty) == parse.get(target, yaml.safe_load)(plain)


@pytest.mark.parametrize("target", ["megatron", "mindspeed"])
def test_bash_sources_the_same_flags_as_the_json_has(make_plan, target, tmp_path):
    exported = export(make_plan(MOE | {"name": NASTY, "layers": 61}, tp=2, pp=4, vpp=2), target)
    script = exported.text + 'printf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "${MEGATRON_ARGS[@]}"'
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["1", *exported.data["args"]]
    assert not list(tmp_path.iterdir())


def test_the_command(cli, make_plan, tmp_path):
    path = tmp_path / "plan.yaml"
    make_plan(framework="deepspeed", zero=3).save(path)
    before = path.read_text()
    printed = cli("export", path)
    assert printed.json()["zero_optimization"]["stage"] == 3
    assert "warning: the model comes from" in printed.err
    assert cli("export", path, "-o", tmp_path / "ds.json").out == ""
    assert (tmp_path / "ds.json").read_text() == printed.out
    assert cli("export", path, "--to", "Megatron", "--json").json()["world_size"] == 16
    for bad in (["-o", path], ["--to", "torchtitan", "--zero", 1, "-o", tmp_path / "ds.json"], ["--to", ""]):
        assert cli("export", path, *bad).status == 2
    assert (path.read_text(), (tmp_path / "ds.json").read_text()) == (before, printed.out)
    assert "no strategy" in cli("export", "llama3-8b", "--device", "a100").err
