"""The balancer's answer, as text."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from planner.frameworks.sapp.read_costs import MB
from planner.plan import Plan
from planner.report import terminal, words
from planner.report.search import step_s
from planner.report.words import printable
from simulator.cost.table import stage_runs

if TYPE_CHECKING:
    from planner.questions.profiled import Balance


def description_text(found: "Balance") -> str:
    shape = found.problem.table.shape
    time = words.seconds(found.step_s) if found.problem.real_times else f"{found.step_s:,.6g} in the description's unit"
    head = (
        f"{sum(found.sizes)} layers on {shape.pp} ranks x {shape.vpp} {'chunk' if shape.vpp == 1 else 'chunks'}, "
        f"{shape.micro_batches:,} micro-batches, {shape.schedule} schedule"
    )
    return "\n\n".join([head, _ranks(found), f"Step time: {time}\n{_proof(found)}", *_mindformers(found)])


def plan_text(found: "Balance", plan: Plan, before: Plan, *, with_lists: bool) -> str:
    assert before.predicted
    gain = step_s(before) / step_s(plan) - 1
    change = (
        f"Against the input's split ({words.seconds(step_s(before))}, {terminal.verdict(before)}): "
        f"{abs(gain):.1%} {'less' if gain < -5e-4 else 'more'} throughput."
    )
    sections = [terminal.job_lines(plan), terminal.plan_lines(plan), _ranks(found), f"{change}\n{_proof(found)}"]
    return "\n\n".join(sections + (_mindformers(found) if with_lists else []))


def _ranks(found: "Balance") -> str:
    """A row for each rank, with a value for each of its chunks."""
    table = found.problem.table
    columns = {"layers": found.sizes} | {name: found.taking(name) for name in found.problem.options[:-1]}
    names = [name if name == "layers" else f"{name} recompute" for name in columns]
    stages = stage_runs(table, found.split)
    mixed = len(table.rows) > 1
    rows = [["", *names, "allocated MB", "of", "kinds" * mixed]]
    for rank, (own, peak) in enumerate(zip(table.stages_by_rank, found.peaks, strict=True)):
        kinds = Counter[str]()
        for run in (run for stage in own for run in stages[stage] if mixed and run.option >= 0):
            kinds[printable(run.row.name)] += run.layers
        rows.append(
            [
                f"rank {rank}",
                *(" + ".join(str(values[stage]) for stage in own) for values in columns.values()),
                f"{peak.allocated_bytes / MB:,.0f}",
                f"{found.problem.limits_bytes[rank] / MB:,.0f}",
                ", ".join(f"{count} {name}" for name, count in kinds.items()),
            ]
        )
    return terminal.table(rows, left=(0, len(rows[0]) - 1))


def _proof(found: "Balance") -> str:
    scope = "split with inner chunks within a layer of each other" if found.even_chunks else "split"
    margin = f"more than {math.ceil(found.gap * 1000) / 1000:.1%} faster" if found.gap else "faster"
    return f"No {scope} is {margin}." + (f" The balancer stopped early ({found.stopped})." if found.stopped else "")


def _mindformers(found: "Balance") -> list[str]:
    lists = found.mindformers()
    lines = (f"  {key}: {values}" for key, values in (lists or {}).items())
    return ["\n".join(["For MindFormers, as [chunk][stage]:", *lines])] if lists else []
