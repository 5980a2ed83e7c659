import json

import pytest

from planner.inputs.loading import complete, gather
from planner.report.explanation import explain, explanation_text, save_explanation
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.spec import GIB

MODEL = {"layers": 8, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 32768}
TOKENS = 2048


def plan_of(model=None, **settings):
    given = {"device": "a100", "gpus": 8, "seq_len": TOKENS, "global_batch": 32, "pp": 4} | settings
    return complete(gather({"model": MODEL | (model or {})}, given))


def test_a_stage_holds_as_many_micro_batches_as_1f1b_warms_up():
    stages = explain(plan_of())["memory"]["stages"]
    assert [stage["in_flight"] for stage in stages] == [4, 3, 2, 1]
    assert [kind["kind"] for kind in stages[0]["layers"]] == ["embedding", "attention+mlp"]


def test_one_stage_keeps_its_rank_and_its_layers():
    whole, part = explain(plan_of(vpp=2)), explain(plan_of(vpp=2), stage=5)
    assert part["memory"]["ranks"] == [whole["memory"]["ranks"][1]]
    assert part["memory"]["stages"] == [whole["memory"]["stages"][5]]
    assert part["compute"]["stages"] == [whole["compute"]["stages"][5]]
    assert [kind["kind"] for kind in part["compute"]["layer_kinds"]] == ["attention+mlp"]


def test_one_operator_is_traced_from_its_shape_to_the_peak():
    data = explain(plan_of(), op="mlp_down")
    [[op]] = (kind["operators"] for kind in data["compute"]["layer_kinds"])
    [[held]] = (kind["operators"] for kind in data["memory"]["layer_kinds"])
    assert (op["flops"], held["parameters"]) == (2 * TOKENS * 4096 * 1024, 4096 * 1024)
    text = explanation_text(data)
    assert "2,048 rows x 1,024 outputs x 4,096 inputs" in text
    assert "16.0 MiB x 2 layers x 4 in flight = 0.12 GiB" in text
    assert "x 8 layers x 16 micro-batches" in text


@pytest.mark.parametrize(
    ("narrowed", "cause"),
    [
        ({"stage": 4}, "stages 0 to 3"),
        ({"stage": -1}, "stages 0 to 3"),
        ({"op": "mlp_dwn"}, "did you mean 'mlp_down'"),
        ({"op": "loss", "stage": 0}, "stage 0 has no operator"),
    ],
)
def test_an_unknown_stage_or_operator_is_refused(narrowed, cause):
    with pytest.raises(InputError, match=cause):
        explain(plan_of(), **narrowed)


def test_each_switch_is_priced_as_the_estimate_prices_it_alone():
    switches = {row["switch"]: row for row in explain(plan_of(recompute_modules="mlp,layernorm"))["recompute"]}
    # Megatron fuses a dense layer's norms into its matmuls, so `layernorm` is no switch here.
    assert set(switches) == {"none", "core_attn", "mlp", "per_op", "full"}
    plain = priced(plan_of()).predicted
    for name, settings in {"mlp": {"recompute_modules": "mlp"}, "full": {"recompute_layers": "all"}}.items():
        alone = priced(plan_of(**settings)).predicted
        assert switches[name]["spared_bytes"] / GIB == pytest.approx(
            plain.peak_allocated_gib - alone.peak_allocated_gib
        )
        assert switches[name]["added_s"] == pytest.approx(alone.step_time_s - plain.step_time_s)
    # The gate, the up projection and their product, in 16 bits.
    assert switches["mlp"]["layer_kinds"][0]["spared_bytes"] == pytest.approx(3 * 2 * TOKENS * 4096, rel=0.05)


def test_a_tied_head_gives_its_matrix_back():
    data = explain(plan_of({"tied_embeddings": True}, pp=1))
    head = data["memory"]["layer_kinds"][-1]
    assert (head["operators"][-1]["name"], head["operators"][-1]["parameters"]) == ("shared_embedding", -32768 * 1024)
    assert head["parameters"] == 1024
    assert "-33.55M" in explanation_text(data)


def test_the_files_hold_all_of_the_data(tmp_path):
    data = explain(plan_of())
    save_explanation(data, tmp_path / "new")
    for name, part in (("compute_result.json", "compute"), ("mem_result.json", "memory")):
        saved = json.loads((tmp_path / "new" / name).read_text())
        assert saved == {**data[part], "recompute": data["recompute"], "stage": None, "op": None}
