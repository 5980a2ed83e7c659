"""The process of one dry run: `python -m planner.frameworks.tracing.worker PLAN PIPELINE_RANK RESULT`."""

import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from planner.frameworks.tracing.fake_device import fake_rank
from planner.frameworks.tracing.limits import DRY_RUNS
from planner.frameworks.tracing.records import REFUSED, Trace
from planner.frameworks.tracing.tracer import Tracer
from planner.frameworks.writing.target import Run
from planner.plan import Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError

STEPS = 2  # the optimizer's state exists only after the first
Prepare = Callable[[Run, Tracer], Callable[[], None]]  # builds the model, and returns its training step


def _prepare_of(framework: str) -> Prepare:
    prepare: Prepare = resolve_name(DRY_RUNS[framework].prepare)
    return prepare


def trace(plan: Plan, pipeline_rank: int) -> Trace:
    """Patches torch for good, so a process can call this only once."""
    run = Run(scenario_of(plan), plan.chosen)
    prepare = _prepare_of(plan.framework)  # imported before tensors turn fake
    world_size = run.strategy.gpus
    with fake_rank(pipeline_rank * world_size // run.strategy.pp, world_size) as tracer:
        step = prepare(run, tracer)
        for _ in range(STEPS):
            step()
        return tracer.result()


def main(plan_file: str, pipeline_rank: str, result_file: str) -> int:
    plan = Plan.model_validate_json(Path(plan_file).read_bytes())
    try:
        result = trace(plan, int(pipeline_rank))
    except InputError as error:
        Path(result_file).write_text(str(error), encoding="utf-8")
        return REFUSED
    Path(result_file).write_text(result.model_dump_json(), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
