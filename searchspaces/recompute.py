"""The ways to recompute that a search covers."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from searchspaces.layout import BLANK
from searchspaces.rules import objections, rules_of
from searchspaces.space import Space
from simulator.scenario import Scenario

Modules = tuple[str, ...]


class RecomputeWays(NamedTuple):
    module_sets: tuple[Modules, ...]
    whole_layers: bool


def module_sets_of(scenario: Scenario, space: Space) -> Sequence[Modules]:
    """Those that are listed, or else the sets of modules that spare something in this model."""
    model = scenario.model
    rules = rules_of(scenario.framework.name)
    if listed := space.values.get("recompute_modules"):
        return listed
    if 0 not in space.values.get("recompute_layers", (0,)) and not rules.mixes_recompute:
        return [()]
    parts = {part for kind in model.layer_kinds() for part in kind.split("+")}
    # A set takes at most one of each group: `moe` holds `moe_act`.
    applies = {
        ("layernorm",): True,
        ("core_attn",): scenario.job.attention == "unfused",
        ("mlp",): "mlp" in parts,
        ("mla_up_proj",): model.mla is not None,
        ("moe_act", "moe"): "moe" in parts,
        ("per_op",): True,
    }
    groups = [[None, *(name for name in group if name in rules.modules)] for group in applies if applies[group]]
    return [tuple(sorted(filter(None, names))) for names in product(*groups)]


def recompute_ways(scenario: Scenario, module_sets: Sequence[Modules]) -> RecomputeWays:
    """Without those that the job itself rules out, as CUDA graphs do whole layers.

    What a framework refuses of the plainest strategies, with a pipeline and without, it refuses of all.
    """
    probes = [BLANK, BLANK.replace(pp=2, vpp=2, schedule="interleaved")]
    refused_anyway = {probe: set(objections(scenario, probe)) for probe in probes}

    def is_refused(**recompute: Any) -> bool:
        return all(set(objections(scenario, probe.replace(**recompute))) - refused_anyway[probe] for probe in probes)

    allowed = tuple(modules for modules in module_sets if not is_refused(recompute_modules=modules))
    return RecomputeWays(allowed, whole_layers=not is_refused(recompute_layers="all"))
