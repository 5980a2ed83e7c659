"""Writes SAPP's layer description. What its format cannot hold goes under keys named `planner`, which it ignores."""

from collections import Counter
from itertools import groupby
from typing import Any

from planner.balancing import OptionName, problem_of
from planner.frameworks.sapp.read_costs import KEYS, MB, MS
from planner.plan import Plan
from simulator.cost.table import Row, Table
from simulator.layers.hook import Hook


def describe_plan(plan: Plan, hook: Hook | None = None) -> dict[str, Any]:
    """With the memory limits and the framework's freedom, so that `planner balance` needs no flags to read it."""
    problem = problem_of(plan, hook)
    description = layer_description(problem.table, plan.model.name)
    description["planner"] |= {
        "memory_limits": [limit / MB for limit in problem.limits_bytes],
        "recompute": problem.recompute,
        "finest_recompute": problem.finest_recompute,
        "empty_ends": problem.empty_ends,
    }
    return description


def layer_description(table: Table, name: str = "model") -> dict[str, Any]:
    """For a table of the simulator's, whose options are full recompute and the plain pass. In ms and MB."""
    body = [(table.rows[kind], "BODY", len(list(same))) for kind, same in groupby(table.layers)]
    entries = []
    seen = Counter[str]()
    for row, role, count in ((table.first, "HEAD", 1), *body, (table.last, "TAIL", 1)):
        seen[row.name] += 1
        own = row.name if seen[row.name] == 1 else f"{row.name}_{seen[row.name]}"  # SAPP tells layers apart by name
        entries.append({"name": own, "model_name": name, "type": role, "nb_layer": count, **_costs(row)})
    pipeline = {
        "version": 1,
        "time_unit": "ms",
        **table.shape._asdict(),
        "hop_times": [hop_s / MS for hop_s in table.hops_s],
        "pass_time": table.pass_s / MS,
        "step_time": table.step_s / MS,
        "memory_buffers": table.buffer_bytes / MB,
    }
    return {
        "name": name,
        "pre_defined_layer": {entries[0]["name"]: 0, entries[-1]["name"]: -1},
        "auto_partition_layer": {entry["name"]: entry["nb_layer"] for entry in entries[1:-1]},
        "layers_description": entries,
        "planner": pipeline,
    }


def _costs(row: Row) -> dict[str, Any]:
    forward_s = row.under(-1).forward_s
    costs: dict[str, Any] = {"time": forward_s / MS, "memory_parameter": row.static_bytes / MB}
    names: tuple[OptionName, ...] = ("none", "full")
    options = {}
    for name, cost in zip(names, reversed(row.options), strict=False):
        if cost is None:
            continue
        # An option exists only if its memory is positive.
        costs[KEYS[name].memory] = max(cost.saved_bytes, int(name != "none")) / MB
        costs[KEYS[name].time] = cost.backward_s / MS
        options[name] = {"weight_time": cost.weight_s / MS, "memory_workspace": cost.workspace_bytes / MB}
        if cost.forward_s != forward_s:
            options[name]["forward_time"] = cost.forward_s / MS
    extras = {"update_time": row.tail_s / MS, "memory_update": row.update_bytes / MB, "options": options}
    return costs | {"planner": extras}
