import pytest

import planner
from planner.scenarios import scenario_of

JOB = {"device": "h100", "gpus": 8, "tp": 2}


@pytest.mark.parametrize(
    ("given", "assumed", "warns"),
    [
        (None, "0.21.0", False),
        ("megatron-core 0.21.0", "0.21.0", False),
        ("0.19.2", "0.19.2", False),
        (" 0.19 ", "0.19.2", False),
        ("core_v0.20.1", "0.20.1", False),
        (0.20, "0.20.1", False),
        ("0.19.0", "0.19.2", True),
        ("0.12.1", "0.19.2", True),
        ("1.0.0rc1", "0.21.0", True),
        ("main", "0.21.0", True),
    ],
)
def test_a_version_gets_the_nearest_known_release(given, assumed, warns):
    plan = planner.load("llama3-8b", framework_version=given, **JOB)
    assert plan.framework_version == scenario_of(plan).framework.version == f"megatron-core {assumed}"
    assert any("not a release" in note for note in plan.notes) == warns


def test_a_stored_version_stays_with_its_framework():
    plan = planner.load("llama3-8b", framework_version="0.19", **JOB)
    assert planner.load(plan).framework_version == "megatron-core 0.19.2"
    moved = planner.load(plan, framework="torchtitan")
    assert (moved.framework_version, moved.notes) == ("torchtitan 0.4.0", ())


def test_a_version_that_is_no_text_is_refused():
    with pytest.raises(planner.InputError, match="framework_version"):
        planner.load("llama3-8b", framework_version=[0, 19], **JOB)


def test_a_later_input_amends_the_numerics():
    first = {"model": {"numerics": {"rotary_base": 1e6, "norm_epsilon": 1e-6}}}
    numerics = planner.load(["llama3-8b", first, {"numerics": {"rotary_base": 5e6}}], **JOB).model.numerics
    assert (numerics.rotary_base, numerics.norm_epsilon, numerics.mtp_loss_weight) == (5e6, 1e-6, None)
