"""Sub-models, hybrids, fine-tuning and the user's own layers."""

import json

import pytest

from planner import catalog
from simulator.errors import InputError
from simulator.layers.counts import count_parameters, sequence_flops
from simulator.layers.hook import Hook
from simulator.layers.op import Collective, Op
from simulator.layers.stack import Stack
from simulator.spec import Job, Model

EXAMPLES = catalog.ROOT / "examples"
SMALL = {"layers": 4, "hidden": 64, "ffn_hidden": 160, "heads": 4, "vocab": 1024}
TOWER = {"name": "vision", "layers": 3, "hidden": 32, "ffn_hidden": 128, "heads": 2, "tokens": 64}
PROJECTOR = {"name": "projector", "kind": "projector", "input_width": 32, "hidden": 64, "tokens": 64}


def layers(hook=None, lora_rank=0, **changes):
    """The operators of each layer."""
    job = Job(seq_len=128, global_batch=1, lora_rank=lora_rank)
    stack = Stack(Model.parse(SMALL | changes), job, hook or Hook())
    return [[op for part in stack.kinds[k].parts for op in stack.ops(part, stack.unsharded())] for k in stack.layers]


def total(ops, key):
    return sum(getattr(op, key) for op in ops)


def test_a_frozen_tower_saves_nothing_unless_something_before_it_trains():
    frozen = TOWER | {"frozen": True}
    assert total(layers(encoders=[frozen, PROJECTOR])[0], "saved_bytes") == 0
    behind = layers(encoders=[TOWER, frozen])[3]
    assert total(behind, "saved_bytes") > 0 == total(behind, "trainable")


def test_lora_adapts_towers_and_trains_projectors_whole():
    tower, _, _, projector, text, *_ = layers(lora_rank=2, encoders=[TOWER, PROJECTOR])
    assert total(tower, "trainable") == 2 * ((32 + 96) + (32 + 32) + 2 * (32 + 128))
    assert total(projector, "trainable") == 32 * 64
    assert total(text, "trainable") == 2 * ((64 + 192) + (64 + 64) + (64 + 320) + (160 + 64))
    assert total(layers(lora_rank=2, encoders=[TOWER | {"frozen": True}])[0], "trainable") == 0


def test_lora_skips_the_weight_gradients_of_matmuls():
    model, job = Model.parse(SMALL), Job(seq_len=128, global_batch=1)
    weights, adapters = 4 * (4 * 64 * 64 + 3 * 64 * 160) + 64 * 1024, 4 * 2 * (256 + 128 + 384 + 224)
    spared = sequence_flops(model, job, Hook()) - sequence_flops(model, job.replace(lora_rank=2), Hook())
    assert spared == pytest.approx(128 * (2 * weights - 6 * adapters))


def test_full_attention_layers_ignore_the_span():
    tower = layers(encoders=[TOWER | {"attention_span": 16, "full_attention_layers": [1]}])[:3]
    flops = [next(op.flops for op in ops if op.name == "attention") for ops in tower]
    assert flops == [4 * 64 * keys * 32 for keys in (16, 64, 16)]


def test_a_parallel_block_saves_its_input_and_its_norm_once():
    assert total(layers()[0], "saved_bytes") - total(layers(parallel_block=True)[0], "saved_bytes") == 2 * 2 * 128 * 64


@pytest.mark.parametrize(
    ("changes", "added"),
    [({"head_bias": True, "tied_embeddings": True}, 1024 - 1024 * 64), ({"embedding_norm": True}, 64)],
)
def test_small_additions(changes, added):
    counts = [count_parameters(Model.parse(values)).parameters for values in (SMALL | changes, SMALL)]
    assert counts[0] - counts[1] == added


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frozen": True}, "every part of the model is frozen"),
        ({"layer_pattern": ["atention+mlp"]}, "did you mean 'attention'"),
        ({"mamba": {"heads": 2, "head_dim": 8, "state_dim": 8}}, "does not name 'mamba'"),
        (
            {"measured_layers": [{"name": "x", "tokens": 1, "forward_s": 1, "backward_s": 1, "saved_bytes": 1}]},
            "not name 'x'",
        ),
        ({"encoders": [{"hidden": 8}]}, "needs ffn_hidden"),
    ],
)
def test_slips_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        layers(**changes)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda shard: 1 / 0, r"layer 'own' failed at test_stack.py:\d+: ZeroDivisionError"),
        (lambda: None, "failed: TypeError"),
        (lambda shard: None, "should return a list of Op, not NoneType"),
        (lambda shard: Op("x"), "should return a list of Op, not Op"),
        (lambda shard: [3], "gave int where an Op belongs"),
        (lambda shard: [Op("x", "gemm")], "kernel: should be 'matmul'"),
        (lambda shard: [Op("x", flops="many")], "flops: should be a valid number"),
        (lambda shard: [Op("x", saved_bytes=-1)], "saved_bytes should be a finite number"),
        (lambda shard: [Op("x", flops=float("nan"))], "flops should be a finite number"),
        (lambda shard: [Op("x", trainable=1)], "trainable exceeds parameters"),
        (lambda shard: [Op("x", "matmul", flops=1)], "needs a shape"),
        (lambda shard: [Op("x", "matmul", shape=(1, 1, 1, 1))], "needs flops"),
        (lambda shard: [Op("x", forward_comm=(Collective("all_reduce", "dp", 1),))], "forward_comm: should be 'tp'"),
        (lambda shard: [Op("x", rerun_by=("core_atn",))], "did you mean 'core_attn'"),
    ],
)
def test_a_bad_hooked_layer_is_named(layer, message):
    with pytest.raises(InputError, match=message):
        layers(Hook(layers={"own": layer}), layer_pattern=["own"])


def test_a_bad_formula_is_named():
    with pytest.raises(InputError, match="formula for 'qkv' gave NoneType"):
        layers(Hook(operators={"qkv": lambda op, shard: None}))
    with pytest.raises(InputError, match="no such operator; did you mean 'mlp_act'"):
        layers(Hook(operators={"mlp_actv": lambda op, shard: op}))
    with pytest.raises(InputError, match="should map names to functions"):
        Hook(layers=[print])


def test_the_example_hook(cli, tmp_path):
    plan, hook = EXAMPLES / "hooked.yaml", ("--hook", EXAMPLES / "hook.py")
    conv, attention, mlp = 3 * 4096**2 + 8 * 4096, 4096 * (2 * 4096 + 2 * 1024) + 4096, 3 * 4096 * 14336 + 4096
    expected = 16 * conv + 8 * attention + 24 * mlp + 2 * 128256 * 4096 + 4096
    assert cli("describe", plan, *hook, "--json").json()["parameters"] == expected
    priced = cli("estimate", plan, *hook, "--cp", 2, "--json").json()
    assert "custom layers" in priced["predicted"]["unvalidated"]
    (saved := tmp_path / "saved.json").write_text(json.dumps(priced))
    assert cli("estimate", saved, *hook, "--json").json() == priced
    for arguments in (("estimate", plan), ("describe", plan), ("describe", saved)):
        result = cli(*arguments)
        assert result.status == 2 and "--hook" in result.err


def test_measured_costs_scale_with_tokens_and_divide_by_tp():
    measured = {"name": "own", "tokens": 64, "forward_s": 1, "backward_s": 3, "saved_bytes": 100, "parameters": 40}
    model = Model.parse(SMALL | {"layer_pattern": ["own"], "measured_layers": [measured]})
    stack = Stack(model, Job(seq_len=128, global_batch=1), Hook())
    (op,) = stack.ops(stack.kinds[0].parts[0], stack.unsharded()._replace(tp=4, micro_batch=3))
    assert (op.measured_s, op.saved_bytes, op.parameters) == ((1.5, 4.5), 150, 10)


@pytest.mark.parametrize(
    ("given", "flags", "untested"),
    [
        (EXAMPLES / "measured-layer.yaml", (), "custom layers"),
        (EXAMPLES / "vision-language.yaml", (), "sub-models"),
        ("t5-v1.1-xxl", ("--pp", 2), "sub-models"),
        ("nemotron-h-56b", ("--cp", 2), "recurrent layers"),
        ("qwen3-next-80b-a3b", ("--ep", 8), "recurrent layers"),
    ],
)
def test_uneven_models_are_priced_and_marked(cli, given, flags, untested):
    result = cli("estimate", given, "--device", "h100", "--gpus", 16, "--tp", 2, *flags, "--json")
    assert untested in result.json()["predicted"]["unvalidated"]


def test_memory_savers_free_what_they_should(cli):
    def predicted(*flags):
        result = cli("estimate", "llama3-8b", "--device", "h100", "--gpus", 8, "--tp", 1, *flags, "--json")
        return (values := result.json()["predicted"]) | values["memory_by_rank"][0]

    base = predicted()
    assert predicted("--optimizer-dtype", "bf16")["optimizer_gib"] == pytest.approx(base["optimizer_gib"] * 6 / 12)
    offloaded = predicted("--optimizer-offload")
    assert offloaded["optimizer_gib"] == 0 and offloaded["host_memory_gib"] > 8 * base["optimizer_gib"]
    offloaded = predicted("--activation-offload")
    assert offloaded["activations_gib"] < base["activations_gib"] / 4 < offloaded["host_memory_gib"] / 8
    assert predicted("--cross-entropy-chunks", 8)["allocated_gib"] < base["allocated_gib"]
    assert predicted("--lora-rank", 8)["gradients_gib"] < base["gradients_gib"] / 100
