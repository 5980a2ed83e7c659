import json
import random
from functools import cache
from itertools import accumulate, product

import pytest

import planner

# From SAPP's format: the key of each option's memory, and its default extra share of the backward.
OPTIONS = {
    "full": ("memory_recompute", 0.5),
    "both": ("memory_both_comm_select", 0.165),
    "selective": ("memory_select_rec", 0.04),
    "communication": ("memory_select_comm", 0.125),
    "none": ("memory_activation", 0),
}
TINY = {"layers": 10, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 32000}
PLAN = {
    "model": TINY,
    "cluster": {"device": "a100", "gpus": 4},
    "job": {"seq_len": 8192, "global_batch": 64},
    "strategy": {"pp": 4, "micro_batch": 8},
    "margin_gib": 48,
}


def entry(kind="BODY", layers=1, time=10, weights=100, **more):
    saved = {"memory_activation": 50} if kind == "BODY" else {}
    return (
        {"name": kind.lower(), "type": kind, "nb_layer": layers, "time": time, "memory_parameter": weights}
        | saved
        | more
    )


@pytest.fixture
def write(tmp_path):
    def save(data, name="costs.json"):
        (tmp_path / name).write_text(json.dumps({"layers_description": data} if isinstance(data, list) else data))
        return tmp_path / name

    return save


def flags(pp, micro_batches, memory):
    return "--pp", pp, "--micro-batches", micro_batches, "--memory", memory


def one_f_one_b(forward, backward, count):
    """The schedule as a recursion, apart from the simulator."""
    pp = len(forward)
    orders = []
    for rank in range(pp):
        ahead = min(pp - rank - 1, count)
        steady = [work for n in range(count - ahead) for work in (("f", n + ahead), ("b", n))]
        orders.append([("f", n) for n in range(ahead)] + steady + [("b", n) for n in range(count - ahead, count)])

    @cache
    def end(rank, work):
        place, source = orders[rank].index(work), rank + (-1 if work[0] == "f" else 1)
        waits = [end(rank, orders[rank][place - 1]) if place else 0, end(source, work) if 0 <= source < pp else 0]
        return max(waits) + (forward if work[0] == "f" else backward)[rank]

    return end(0, ("b", count - 1))


def brute_force(entries, pp, count, memory):
    head, *body, tail = entries
    layers = [kind for kind in body for _ in range(kind["nb_layer"])]

    def stage(rank, own):
        """Its forward, and its fastest backward that fits: a slower one cannot shorten the step."""
        ends = [head] * (rank == 0) + [tail] * (rank == pp - 1)
        backwards = []
        for names in product(OPTIONS, repeat=len(own)):
            if list(names) != sorted(names, key=list(OPTIONS).index) or {"selective", "communication"} <= set(names):
                continue
            chosen = [(layer, *OPTIONS[name]) for layer, name in zip(own, names, strict=True)]
            saved = min(pp - rank, count) * sum(layer.get(key, 1e9) for layer, key, _ in chosen)
            if saved + sum(layer["memory_parameter"] for layer in own + ends) <= memory:
                backwards.append(sum(2 * layer["time"] * (1 + share) for layer, _, share in chosen))
        ends_time = sum(layer["time"] for layer in ends)
        return sum(layer["time"] for layer in own) + ends_time, min(backwards, default=float("inf")) + 2 * ends_time

    best = float("inf")
    for sizes in product(range(len(layers) + 1), repeat=pp):
        if sum(sizes) == len(layers) and all(sizes[1:-1]):
            cuts = list(accumulate(sizes, initial=0))
            stages = [stage(rank, layers[cuts[rank] : cuts[rank + 1]]) for rank in range(pp)]
            best = min(best, one_f_one_b(*zip(*stages, strict=True), count))
    return best


@pytest.mark.parametrize("seed", range(16))
def test_equals_brute_force(cli, write, seed):
    rng = random.Random(seed)
    shares = {"full": 0.1, "both": 0.45, "selective": 0.8, "communication": 0.6}
    body = []
    for layers in rng.choice([(5,), (2, 3), (1, 2, 2)]):
        saved = rng.randint(60, 120)
        options = {OPTIONS[name][0]: int(saved * share) for name, share in shares.items() if rng.random() < 0.8}
        body.append(entry("BODY", layers, rng.randint(5, 30), rng.randint(10, 60), memory_activation=saved, **options))
    entries = [entry("HEAD", 1, rng.randint(0, 9), 70), *body, entry("TAIL", 1, rng.randint(5, 40), 90)]
    pp, count, memory = rng.choice([2, 3]), rng.randint(2, 7), rng.randint(170, 480) + 0.5
    expected = brute_force(entries, pp, count, memory)
    done = cli("balance", write(entries), *flags(pp, count, memory), "--gap", 0, "--json")
    if expected == float("inf"):
        assert (done.status, done.out) == (1, "")
    else:
        assert done.json()["balance"]["step_time"] == pytest.approx(expected, rel=1e-5)
        assert max(done.json()["balance"]["memory_by_rank_mib"]) <= memory


def test_interleaving_has_the_published_bubble(cli, write):
    found = cli("balance", write([entry(layers=8)]), *flags(2, 4, "1GiB"), "--vpp", 2, "--json").json()["balance"]
    assert found["step_time"] == pytest.approx(4 * 120 + 120 / 2)  # (pp - 1) / vpp of a rank's pass
    assert found["limit_by_rank_mib"] == [1024, 1024]


@pytest.mark.parametrize(
    ("keys", "backward"),
    [
        ({"memory_recompute": 1}, 30),
        ({"memory_select_rec": 1}, 20.8),
        ({"memory_select_comm": 1}, 22.5),
        ({"memory_both_comm_select": 1}, 23.3),
        ({"memory_recompute": "1e0", "recompute_coef": "0.25"}, 25),
        ({"memory_recompute": 1, "recompute_coef": 0.25, "recompute_time": 41}, 41),
        ({"memory_recompute": 1, "backward_time": 30, "recompute_time": None}, 45),
        ({"memory_activation": 1, "backward_coef": 0.1}, 22),
    ],
)
def test_backward_time_of_each_option(cli, write, keys, backward):
    found = cli("balance", write([entry(**keys)]), *flags(1, 1, 110), "--json").json()["balance"]
    assert found["step_time"] == pytest.approx(10 + backward)


def test_mindformers_counts_from_the_first_layer(cli, write):
    keys = ["memory_recompute", "memory_both_comm_select", "memory_select_rec", "memory_activation"]
    entries = [entry(weights=0, **{"memory_activation": 999, key: 1}) for key in keys]
    done = cli("balance", write(entries), *flags(1, 1, 10), "--json")
    expected = {"offset": [[0]], "recompute": [[1]], "select_recompute": [[3]], "select_comm_recompute": [[2]]}
    assert done.json()["balance"]["mindformers"] == expected


def test_offsets_are_by_chunk_then_stage(cli, write):
    done = cli("balance", write([entry(layers=9)]), *flags(2, 4, 9999), "--vpp", 2, "--layers-per-stage", "1,3,2,3")
    assert "offset: [[-1, 1], [0, 1]]" in done.out


def test_infeasible_says_how_much_is_missing(cli, write, tmp_path):
    path = write([entry(layers=2, memory_recompute=10)])
    done = cli("balance", path, *flags(1, 1, 200), "-o", tmp_path / "out.json")
    assert (done.status, done.out, (tmp_path / "out.json").exists()) == (1, "", False)
    assert "no split of the layers fits. One would with 20 MB" in done.err


@pytest.mark.parametrize(
    ("entries", "more", "message"),
    [
        ([entry(time=-1)], (), "layers_description.0.time"),
        ([entry(weights=1e14)], (), "both are in MB"),
        ([entry(memory_recompute=1, recompute_time=1e14)], (), "one unit"),
        ([entry(time=0)], (), "time is 0"),
        ([entry(memory_recompute="lots")], (), "layers_description.0.memory_recompute"),
        ([entry(memory_activation=None)], (), "memory_activation: is missing"),
        ([entry("MIDDLE")], (), "'HEAD', 'BODY' or 'TAIL'"),
        ([entry("HEAD")], (), "BODY layers"),
        ([entry(layers=4000), entry(layers=4000)], (), "4,096"),
        (["x"], (), "should be an object"),
        ([entry()], ("--pp", 8), "cannot fill"),
        ([entry()], ("--memory", "80 apples"), "--memory"),
        ([entry()], ("--micro-batch", 2), "has no effect"),
        ([entry()], ("--schedule", "zbv", "--vpp", 3), "needs vpp 2"),
        ([entry()], ("--layers-per-stage", "1,1"), "add up to 1"),
    ],
)
def test_bad_input(cli, write, entries, more, message):
    done = cli("balance", write(entries), *flags(1, 1, 999), *more)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_missing_flags_and_misspelt_keys_are_named(cli, write):
    path = write([entry(memory_recompte=1)])
    assert "needs --micro-batches, --memory" in cli("balance", path, "--pp", 1).err
    assert "did you mean 'memory_recompute'" in cli("balance", path, *flags(1, 1, 999)).err


@pytest.mark.parametrize(
    ("changes", "more"),
    [
        ({}, ()),
        ({}, ("--per-stage-recompute",)),
        ({"strategy": {"pp": 2, "vpp": 2, "micro_batch": 8}}, ()),
        ({"framework": "generic", "strategy": {"pp": 2, "vpp": 2, "schedule": "zbv", "micro_batch": 8}}, ()),
        (
            {
                "framework": "mindformers",
                "model": TINY | {"layer_pattern": ["attention+mlp", "mlp"] * 5},
                "strategy": {"pp": 4, "micro_batch": 4},
            },
            (),
        ),
    ],
)
def test_a_written_description_gives_the_plans_answer(cli, write, tmp_path, changes, more):
    plan = PLAN | changes
    direct = cli("balance", write(plan, "plan.json"), "--json", *more).json()
    cli("estimate", tmp_path / "plan.json", "--layer-costs", tmp_path / "costs.json")
    done = cli("balance", tmp_path / "costs.json", "--json", *more)
    read, predicted = done.json()["balance"], direct["plan"]["predicted"]
    assert not done.err
    for key in ("layers_per_stage", "recompute_per_stage", "mindformers"):
        assert read[key] == direct["balance"][key]
    assert read["step_time"] == pytest.approx(predicted["step_time_s"])
    assert read["memory_by_rank_mib"] == pytest.approx([1024 * r["allocated_gib"] for r in predicted["memory_by_rank"]])
    assert predicted["safe"] and not direct["plan"]["objections"]


def test_a_plan_equals_brute_force_over_estimates(cli, write, tmp_path):
    plan = PLAN | {"model": TINY | {"layers": 6}, "strategy": {"pp": 2, "micro_batch": 16}}
    estimates = [
        planner.estimate(plan, layers_per_stage=[first, 6 - first], recompute_layers=count).predicted
        for first, count in product(range(7), repeat=2)
    ]
    best = min(estimate.step_time_s for estimate in estimates if estimate.safe)
    assert best > min(estimate.step_time_s for estimate in estimates), "memory should decide"
    assert cli("balance", write(plan, "plan.json"), "--gap", 0, "-o", tmp_path / "out.yaml").status == 0
    assert planner.estimate(tmp_path / "out.yaml").predicted.step_time_s == pytest.approx(best)


def test_flags_pin_a_plans_split_and_count(cli, write):
    pins = "--layers-per-stage", "2,2,3,3", "--recompute-layers", 2
    strategy = cli("balance", write(PLAN, "plan.json"), *pins, "--json").json()["plan"]["strategy"]
    assert (strategy["layers_per_stage"], strategy["recompute_layers"]) == ([2, 2, 3, 3], 2)


def test_sapps_own_example(cli, shared):
    path = shared / "samples/layer-costs/test.json"
    found = cli("balance", path, *flags(16, 32, 56000), "--vpp", 2, "--json").json()["balance"]
    assert found["gap"] <= 0.01 and sum(found["layers_per_stage"]) == 96
    assert max(found["memory_by_rank_mib"]) <= 56000
