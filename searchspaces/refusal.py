"""Why a space holds no legal layout."""

from typing import Any

from searchspaces.rules import objections, rules_of, without_idle_overlaps
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.schedules import SCHEDULES
from simulator.soundness import checked_strategy
from simulator.spec import Strategy

FALLBACK = "the listed values do not go together, or make more stages than layers"


def refusal(scenario: Scenario, space: Space) -> str:
    """What is wrong with the plainest strategy that has the pinned values."""
    rules = rules_of(scenario.framework.name)
    pinned = _with_implied_pipeline({name: values[0] for name, values in space.values.items()})
    plain = {"zero": 1 if 1 in rules.zeros else rules.zeros[-1], "cp_mode": rules.cp_modes[0]}
    probe = Strategy.parse(plain | pinned)
    if "dp" not in pinned:
        probe = probe.replace(dp=max(1, scenario.cluster.gpus // probe.gpus))
    probe = without_idle_overlaps(scenario, probe, chosen=pinned)
    reasons = list(rules.check_dense(scenario, probe))
    try:
        reasons = reasons or objections(scenario, checked_strategy(scenario, probe))
    except InputError as error:
        return f"no layout is possible: {error}"
    return f"no layout is legal for {scenario.framework.name}: {'; '.join(reasons) or FALLBACK}"


def _with_implied_pipeline(pinned: dict[str, Any]) -> dict[str, Any]:
    """A pinned split or schedule says something about pp and vpp."""
    if "layers_per_stage" in pinned:
        stages = len(pinned["layers_per_stage"])
        pp = pinned.get("pp", max(1, stages // pinned.get("vpp", 1)))
        pinned = {"pp": pp, "vpp": max(1, stages // pp)} | pinned
    if pinned.get("schedule") in SCHEDULES:
        pinned = {"pp": 2, "vpp": SCHEDULES[pinned["schedule"]].chunks or 2} | pinned
    return pinned
