"""Each framework really trains from our exports, on CPU ranks, and must compute what the unsplit model does."""

import runpy
from pathlib import Path

import pytest

import planner

pytestmark = pytest.mark.heavy
tiny = runpy.run_path(str(Path(__file__).with_name("tiny_models.py")))
ask = tiny["ask"]

JOB = {"device": "h100", "seq_len": tiny["SEQ_LEN"], "global_batch": tiny["GLOBAL_BATCH"], "gpus": 1, "tp": 1}
# In fp32, results differ only by the order of their sums.
EXACT = JOB | {"precision": "fp32", "fused_cross_entropy": False}
TOLERANCE = 1e-4
# Flags that the first release left out. Each is taken out again, to show that the test would notice.
NEEDED = {
    "llama": "--use-rope-scaling",
    "qwen3_moe": "--norm-epsilon 0.001",
    "qwen2_moe": "--moe-router-pre-softmax",
    "deepseek_v3": "--moe-router-topk-scaling-factor 2.5",
    "glm4_moe": "--rotary-percent 0.5",
    "mixtral": "--rotary-base 50",
}
MEGATRON_SPLITS = [
    ("llama", {"gpus": 4, "tp": 2, "pp": 2, "layers_per_stage": [1, 3]}),
    ("llama", {"gpus": 2, "pp": 2, "vpp": 2, "layers_per_stage": [0, 2, 1, 1], "recompute_layers": [1, 0, 1, 0]}),
    ("llama", {"gpus": 2, "zero": 3}),
    ("qwen2", {"gpus": 4, "tp": 2, "pp": 2, "zero": 0, "sequence_parallel": False}),
    ("qwen3_moe", {"gpus": 4, "tp": 2, "pp": 2, "ep": 2, "layers_per_stage": [3, 1]}),
    ("glm4_moe", {"gpus": 4, "tp": 2, "ep": 4, "recompute_modules": "moe"}),
    ("deepseek_v3", {"gpus": 4, "tp": 2, "pp": 2, "ep": 2, "layers_per_stage": [1, 3]}),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each model type its folder, and transformers' logits and loss."""
    root = tmp_path_factory.mktemp("models")
    return {name: (root / name, *tiny["save"](name, root / name)) for name in tiny["CONFIGS"]}


def megatron_request(folder, without=None, **settings):
    if folder.name == "gpt_oss":  # only the local experts clamp before they add the bias, and only when fused
        settings["fused_activation"] = False
    data = planner.export(folder, **EXACT | {"attention": "unfused"} | settings).data
    line = " ".join(data["args"])
    assert without is None or without in line
    args = [*line.replace(without or "", "").split(), "--train-iters", str(tiny["STEPS"]), "--lr", "3e-3"]
    return data | {"args": args, "weights": str(folder / "weights.pt")}


def ranks_of(answer):
    assert "error" not in answer, answer["error"]
    return answer["ranks"]


@pytest.fixture(scope="module")
def unsplit(models):
    answers = ask("train_megatron", [megatron_request(folder) for folder, *_ in models.values()])
    return dict(zip(models, answers, strict=True))


def largest_error(answer, logits):
    return float((logits.new_tensor(ranks_of(answer)[0]["logits"]) - logits).abs().max())


@pytest.mark.parametrize("name", tiny["CONFIGS"])
def test_megatron_has_the_logits_of_transformers(models, unsplit, name):
    _, logits, loss = models[name]
    assert largest_error(unsplit[name], logits) < TOLERANCE
    assert ranks_of(unsplit[name])[0]["losses"][0] == pytest.approx(loss, abs=TOLERANCE)


def test_the_logits_differ_without_a_flag(models):
    answers = ask("train_megatron", [megatron_request(models[name][0], flag) for name, flag in NEEDED.items()])
    for name, answer in zip(NEEDED, answers, strict=True):
        assert largest_error(answer, models[name][1]) > 10 * TOLERANCE, name


def test_megatron_trains_a_split_model_as_the_unsplit_one(models, unsplit):
    answers = ask("train_megatron", [megatron_request(models[name][0], **split) for name, split in MEGATRON_SPLITS])
    for (name, split), answer in zip(MEGATRON_SPLITS, answers, strict=True):
        ranks = ranks_of(answer)
        [whole] = ranks_of(unsplit[name])
        assert whole["losses"][-1] < whole["losses"][0] - 1
        assert ranks[-1]["losses"] == pytest.approx(whole["losses"], abs=TOLERANCE), (name, split)
        assert ranks[-1]["gradient_norms"] == pytest.approx(whole["gradient_norms"], abs=TOLERANCE), (name, split)
        if "layers_per_stage" in split:
            by_stage = [
                len(chunk) for chunks in zip(ranks[0]["layers"], ranks[-1]["layers"], strict=True) for chunk in chunks
            ]
            assert by_stage == split["layers_per_stage"]


TORCHTITAN_SPLITS = [
    ("llama", {"gpus": 4, "tp": 2, "pp": 2, "layers_per_stage": [1, 3]}),
    ("llama", {"gpus": 2, "pp": 2, "vpp": 2, "recompute_layers": "all"}),
    ("qwen3_moe", {"gpus": 2, "ep": 2}),
]


def test_torchtitan_trains_a_split_model_as_the_unsplit_one(models):
    cases = [(name, {}) for name in dict(TORCHTITAN_SPLITS)] + TORCHTITAN_SPLITS
    requests = []
    for name, split in cases:
        folder = models[name][0]
        plan = planner.load(folder, **EXACT | split, framework="torchtitan", framework_version="0.2.2")
        request = {"toml": planner.export(plan).text, "model": plan.model.to_dict(), "steps": tiny["STEPS"]}
        requests.append(request | {"world_size": plan.cluster.gpus, "weights": str(folder / "weights.pt")})
    unsplit = {}
    for (name, split), answer in zip(cases, ask("train_torchtitan", requests, "torchtitan-0.2.2"), strict=True):
        last = ranks_of(answer)[-1]
        whole = unsplit.setdefault(name, last)
        assert whole["losses"][-1] < whole["losses"][0] - 0.1
        assert last["losses"] == pytest.approx(whole["losses"], abs=TOLERANCE), (name, split)
        # Its pipeline sums the gradients over a step's tokens, where it otherwise takes their mean.
        scale = tiny["GLOBAL_BATCH"] * tiny["SEQ_LEN"] if "pp" in split else 1
        norms = [norm / scale for norm in last["gradient_norms"]]
        assert norms == pytest.approx(whole["gradient_norms"], rel=10 * TOLERANCE), (name, split)
        if "layers_per_stage" in split:
            assert [ranks_of(answer)[0]["layers"], last["layers"]] == split["layers_per_stage"]


EXPERT_FAMILIES = ("qwen3_moe", "qwen2_moe", "mixtral", "deepseek_v2", "deepseek_v3", "glm4_moe")
DEEPSPEED_SPLITS = [
    ("llama", {"gpus": 2, "zero": 1}),
    ("llama", {"gpus": 2, "zero": 2, "micro_batch": 2}),
    ("llama", {"gpus": 2, "zero": 3}),
    ("llama", {"gpus": 4, "zero": 1, "tp": 2, "sequence_parallel": False}),
    ("qwen2", {"gpus": 2, "zero": 2, "tp": 2, "sequence_parallel": False}),
    *((name, {"gpus": 2, "zero": 1, "ep": 2}) for name in EXPERT_FAMILIES),
    ("llama", {"gpus": 2, "zero": 1, "precision": "bf16"}),
]


def deepspeed_request(folder, split):
    config = planner.export(folder, **EXACT | split, framework="deepspeed").data
    return {"config": config, "world_size": split["gpus"], "folder": str(folder), "steps": tiny["STEPS"]}


def test_deepspeed_reduces_in_16_bits_and_gathers_within_its_step(models):
    """Whatever the gradients are summed in. Below stage 3 it all-reduces them."""
    splits = [{"gpus": 2, "zero": zero, "precision": "bf16", "grad_dtype": "fp32"} for zero in (1, 2, 3)]
    answers = ask("train_deepspeed", [deepspeed_request(models["llama"][0], split) for split in splits])
    one, two, three = (ranks_of(answer)[0] for answer in answers)
    for rank in one, two:
        assert rank["collectives"] == [["all_gather_into_tensor", 2], ["all_reduce", 2]]
        assert rank["in_steps"] == [["all_gather_into_tensor", 2]]
    assert three["collectives"] == [["all_gather_into_tensor", 2], ["reduce_scatter_tensor", 2]]


def test_deepspeed_splits_the_experts_of_qwen3_next(tmp_path):
    """AutoEP cannot tell which of its families this is, unless the config says so."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    heads |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 16}
    tiny["save"]("qwen3_next", tmp_path, tiny["CONFIGS"]["qwen2_moe"] | heads)
    [answer] = ask("train_deepspeed", [deepspeed_request(tmp_path, {"gpus": 2, "zero": 1, "ep": 2})])
    first = ranks_of(answer)[0]
    assert first["losses"] == pytest.approx(first["unsplit"], abs=10 * TOLERANCE)


def test_deepspeed_trains_as_plain_pytorch_does(models):
    requests = [deepspeed_request(models[name][0], split) for name, split in DEEPSPEED_SPLITS]
    for (name, split), answer in zip(DEEPSPEED_SPLITS, ask("train_deepspeed", requests), strict=True):
        first = ranks_of(answer)[0]
        tolerance = 0.05 if split.get("precision") == "bf16" else TOLERANCE
        assert first["unsplit"][0] == pytest.approx(models[name][2], abs=TOLERANCE)
        assert first["unsplit"][-1] < first["unsplit"][0] - 0.2
        assert first["losses"] == pytest.approx(first["unsplit"], abs=tolerance), (name, split)
        if "tp" in split or "ep" in split:  # what DeepSpeed does not recognise, it leaves whole without a word
            plan = planner.estimate(models[name][0], **EXACT | split, framework="deepspeed")
            priced = plan.predicted.memory_by_rank[0].weights_gib * 2**30 / 4
            assert first["parameters"] == pytest.approx(priced, rel=0.005), (name, split)
