import json

import pytest

DENSE = "llama3-70b --device a100 --gpus 64 --seq-len 4096 --global-batch 256 "
SMALL = "llama3-8b --device a100 --gpus 8 --seq-len 8192 "
TOO_LARGE = [
    DENSE + "--tp 4 --pp 8 --vpp 2 --micro-batch 4",
    DENSE + "--tp 1",
    DENSE + "--tp 2 --pp 4 --dp 8 --layers-per-stage 26,18,18,18 --recompute-layers 2,1,0,0",
    DENSE + "--tp 2 --micro-batch 2 --framework torchtitan",
    DENSE + "--tp 4 --pp 4 --schedule gpipe --framework generic",
    DENSE + "--tp 2 --zero 3 --zero-group 2",
    SMALL + "--micro-batch 2 --no-fused-cross-entropy",
    SMALL + "--micro-batch 4 --framework deepspeed",
    "mixtral-8x7b --device h100 --gpus 32 --pp 2 --ep 2 --global-batch 128",
    "qwen2.5-vl-7b --device a100-sxm-40gb --gpus 8 --pp 2",
    "llama3.1-405b --device h100 --gpus 8 --tp 8",
    "llama3-8b --device a100-sxm-40gb --dp 2",
    "llama3-8b --device rtx-4090 --gpus 2 --framework transformers --zero 0 --global-batch 8",
    "llama3-8b --device a10g --gpus 4 --framework transformers-deepspeed --zero 2 --global-batch 8",
]


@pytest.fixture
def estimate(cli):
    def call(line, *more):
        done = cli("estimate", *line.split(), *more, "--json")
        assert done.status == 0, done.err
        return done.json()

    return call


def needed(plan):
    return [rank["needed_gib"] for rank in plan["predicted"]["memory_by_rank"]]


def suggestion(plan, *changes):
    return next(some for some in plan["advice"]["suggestions"] if some["changes"] == list(changes))


@pytest.mark.parametrize("line", TOO_LARGE)
def test_pasting_a_suggestions_flags_gives_the_safe_and_legal_plan_it_promised(estimate, line):
    plan = estimate(line)
    advice = plan["advice"]
    assert advice["verdict"] == "over"
    assert needed(plan)[advice["fullest_rank"]] == max(needed(plan))
    assert advice["suggestions"]
    for some in advice["suggestions"]:
        fixed = estimate(line, *some["flags"])
        assert (fixed["predicted"]["safe"], fixed["objections"]) == (True, []), some
        assert fixed["predicted"]["step_time_s"] == pytest.approx(some["step_time_s"]), some
        assert some["step_time_s"] == pytest.approx(plan["predicted"]["step_time_s"] * (1 + some["slower_by"]))
        assert all(fixed["job"][key] == plan["job"][key] for key in ("seq_len", "global_batch"))
        if some["alters"] == "nothing":
            assert fixed["cluster"] == plan["cluster"]
            kernels = {"attention", "fused_cross_entropy", "cross_entropy_chunks"}
            kernels |= {"loss_kernel", "fused_kernels", "sync_each_batch"}
            assert {key for key, value in fixed["job"].items() if value != plan["job"][key]} <= kernels
    order = [(["nothing", "numerics", "job"].index(some["alters"])) for some in advice["suggestions"]]
    assert order == sorted(order)


def test_a_suggestion_can_be_exported(estimate, cli):
    line = SMALL + "--tp 2 --micro-batch 4 --no-fused-cross-entropy"
    suggestions = estimate(line)["advice"]["suggestions"]
    assert suggestions
    for some in suggestions:
        assert cli("export", *line.split(), *some["flags"], "--to", "megatron").status == 0, some


def test_it_recomputes_the_fewest_layers_that_do(estimate):
    line = SMALL + "--tp 8 --micro-batch 16 --global-batch 16"
    flag, count = suggestion(estimate(line), "recompute_layers")["flags"]
    assert estimate(line, flag, count)["predicted"]["safe"]
    assert not estimate(line, flag, int(count) - 1)["predicted"]["safe"]


def test_layers_move_off_the_rank_that_overflows(estimate):
    plan = estimate(DENSE + "--tp 4 --pp 8 --layers-per-stage 17,9,9,9,9,9,9,9")
    layers = [int(count) for count in suggestion(plan, "layers_per_stage")["flags"][1].split(",")]
    assert plan["advice"]["ranks_over"] == [0]
    assert sum(layers) == 80
    assert layers[0] < 17


def test_where_weights_alone_overflow_the_advice_is_more_sharding(estimate, cli):
    line = "llama3-70b --device a100 --gpus 64 --seq-len 512 --global-batch 64 --tp 1"
    advice = estimate(line)["advice"]
    assert advice["state_overflows"]
    assert advice["suggestions"]
    for some in advice["suggestions"]:
        assert {"--zero", "--tp", "--pp"} & set(some["flags"])
        assert "--seq-len" not in some["flags"]
    assert "need more sharding" in cli("estimate", *line.split()).out
    assert not estimate(SMALL + "--tp 8 --micro-batch 16")["advice"]["state_overflows"]


def test_fit_takes_the_margin_off_the_capacity_and_forgives_the_tolerance(estimate, cli):
    line = SMALL + "--tp 4"
    plan = estimate(line)
    spare = plan["predicted"]["capacity_gib"] - max(needed(plan))
    assert plan["advice"]["suggestions"] == []
    for margin, tolerance, status, word in [
        (spare - 1, 0, 0, "Fits"),
        (spare + 1, 0, 1, "Does not fit"),
        (spare + 1, "2 GiB", 0, "Close"),
        (spare - 1, 2, 0, "Close"),
        (spare + 3, 2, 1, "Does not fit"),
    ]:
        done = cli("estimate", *line.split(), "--fit", "--margin", margin, "--tolerance", tolerance)
        assert (done.status, f"\n{word}:" in done.out) == (status, True)
    assert cli("estimate", *line.split(), "--margin", spare + 1).status == 0


def test_a_plan_inside_its_safety_margin_passes_and_gets_advice(estimate, cli, tmp_path):
    line = SMALL + "--tp 4"
    (tmp_path / "tight.json").write_text(json.dumps({"like": "a100", "memory_gib": max(needed(estimate(line))) + 0.1}))
    done = cli("estimate", *line.split(), "--device", tmp_path / "tight.json", "--fit")
    assert done.status == 0
    assert "Fits, but not safely" in done.out
    assert "--tp 8" in done.out
