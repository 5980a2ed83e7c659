"""The enumeration against a plain loop over every degree."""

from itertools import product

import pytest

import planner
from planner import catalog
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from searchspaces.layouts import Layouts
from searchspaces.rules import objections
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.soundness import checked_strategy
from simulator.spec import Strategy

DENSE = {"layers": 7, "hidden": 1536, "ffn_hidden": 6144, "heads": 12, "vocab": 32000}
SPARSE = DENSE | {"moe": {"experts": 6, "top_k": 2, "expert_ffn_hidden": 768}}


def layouts_of(model, space, **settings):
    settings = {"device": "h100", "gpus": 12, "seq_len": 6144, "global_batch": 36} | settings
    plan = complete(gather({"model": model}, settings), needs_strategy=False)
    return Layouts(scenario_of(plan), Space.parse(space))


def accepted(scenario, strategy):
    try:
        checked_strategy(scenario, strategy)
    except InputError:
        return False
    return not objections(scenario, strategy)


@pytest.mark.parametrize("model", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("framework", catalog.names("frameworks"))
def test_every_legal_set_of_degrees_is_listed_and_no_other(framework, model):
    fixed = {"recompute_modules": [], "overlap_ep": False, "etp": 1, "cp_mode": "a2a", "vpp": 1, "schedule": "1f1b"}
    layouts = layouts_of(model, fixed, framework=framework)
    listed = [layout.strategy(12) for layout in layouts]
    assert len(set(listed)) == len(listed) <= layouts.size
    assert all(accepted(layouts.scenario, strategy) for strategy in listed)
    expected = set()
    for tp, pp, cp in product(range(1, 13), range(1, 8), range(1, 13)):
        for ep, micro_batch in product(range(1, 7), range(1, 37)) if 12 % (tp * pp * cp) == 0 else ():
            dp = 12 // (tp * pp * cp)
            if 6 % ep or 36 % (dp * micro_batch):
                continue
            base = Strategy.parse(
                fixed | {"tp": tp, "pp": pp, "cp": cp, "dp": dp, "ep": ep, "micro_batch": micro_batch}
            )
            switches = product((True, False), (1, 3), (True, False))
            ways = (base.replace(sequence_parallel=s, zero=zero, overlap_dp=o) for s, zero, o in switches)
            if any(accepted(layouts.scenario, strategy) for strategy in ways):
                expected.add((tp, pp, cp, dp, ep, micro_batch))
    assert {(s.tp, s.pp, s.cp, s.dp, s.ep, s.micro_batch) for s in listed} == expected


def test_degrees_need_not_be_powers_of_two():
    layouts = layouts_of(SPARSE, {"recompute_modules": [], "micro_batch": [1, 3], "cp_mode": "ring", "zero": 1})
    listed = [layout.strategy(12) for layout in layouts]
    for name in ("tp", "pp", "dp", "cp", "ep", "etp", "vpp", "micro_batch"):
        assert 3 in {getattr(strategy, name) for strategy in listed}, name


def test_a_listed_value_is_tried_even_where_auto_leaves_it_out():
    def values(name, space):
        layouts = layouts_of(DENSE, {"recompute_modules": [], "cp": 1, "tp": 2} | space, framework="generic")
        return {getattr(layout.strategy(12), name) for layout in layouts}

    for name, value in (("schedule", "gpipe"), ("zero", 0), ("overlap_dp", False)):
        assert value not in values(name, {})
        assert values(name, {name: value}) == {value}


@pytest.mark.parametrize("name", catalog.names("spaces"))
def test_a_shipped_space_reads_back_as_it_is_written(name):
    space = Space.parse(catalog.entry("spaces", name))
    assert Space.parse(space.to_dict()) == space


def test_the_forms_of_a_dimension():
    assert Space.parse({"tp": "2, 4,2"}) == Space.parse({"tp": [2, "4"], "pp": "AUTO", "cp": None})
    assert Space.parse({"layers_per_stage": [3, 4]}).values == {"layers_per_stage": ((3, 4),)}
    assert Space.parse({"recompute_modules": ["mlp", "layernorm"]}).values["recompute_modules"] == (
        ("layernorm", "mlp"),
    )
    assert Space.parse({"recompute_modules": [[], ["mlp"]]}).values["recompute_modules"] == ((), ("mlp",))
    assert Space.parse({"tp": 2, "pp": 2}).narrowed({"tp": "auto", "cp": 4}).values == {"pp": (2,), "cp": (4,)}


def test_auto_has_no_cap_on_the_micro_batch_nor_floors_under_cp_and_ep():
    model = SPARSE | {"moe": SPARSE["moe"] | {"experts": 96}}
    layouts = layouts_of(model, {"pp": 1, "tp": 1, "etp": 1}, seq_len=1536, global_batch=12 * 256)
    listed = [layout.strategy(12) for layout in layouts]
    assert max(strategy.micro_batch for strategy in listed) == 256
    assert max(strategy.cp for strategy in listed) == 12
    assert min(strategy.ep for strategy in listed) == 1


@pytest.mark.parametrize("model", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("mode", ["ring", "a2a", "all_gather"])
def test_a_factor_common_to_cp_and_the_micro_batch_never_helps(model, mode):
    """That is why `auto` leaves such layouts out."""
    job = {"device": "h100", "gpus": 24, "seq_len": 6144, "global_batch": 144, "cp_mode": mode}
    for (cp, micro_batch, factor), more in product([(2, 2, 2), (6, 3, 3), (4, 6, 2)], [{"pp": 2}, {"zero": 3}]):
        left_out = planner.estimate({"model": model}, **job, **more, cp=cp, micro_batch=micro_batch).predicted
        kept = planner.estimate({"model": model}, **job, **more, cp=cp // factor, micro_batch=micro_batch // factor)
        assert kept.predicted.step_time_s <= left_out.step_time_s
        assert kept.predicted.peak_allocated_gib <= left_out.peak_allocated_gib * (1 + 1e-9)
