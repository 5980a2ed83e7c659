"""The public functions. They print nothing, and import a solver or a plotting library only when they need it.

`source` is what the command line takes as INPUT, or a mapping, a Plan, or a list of these. `settings` are its flags,
with underscores: `device="a100"`, `gpus=64`, `tp=4`, `margin_gib=2`.
"""

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from planner.hooks import load_hook
from planner.launchers import registry
from planner.launchers.target import Export
from planner.loading import Input, complete, gather
from planner.plan import Plan
from planner.scenarios import priced
from planner.search.request import SpaceInput, load_job, load_space
from planner.search.result import Options, SearchResult
from simulator.layers.hook import Hook

if TYPE_CHECKING:
    from planner.report.simulation import Simulation

Source = Input | Sequence[Input]
HookInput = Hook | str | PathLike[str] | None


def load(source: Source, **settings: Any) -> Plan:
    """Read a plan, and fill in what it leaves open."""
    return complete(gather(source, settings))


def estimate(source: Source, *, hook: HookInput = None, **settings: Any) -> Plan:
    """The plan with `predicted`, and with `objections` if its framework would refuse it."""
    return priced(load(source, **settings), load_hook(hook))


def search(
    source: Source,
    *,
    space: SpaceInput = None,
    per_stage_recompute: bool = False,
    gap: float = Options.gap,
    time_limit_s: float | None = None,
    alternatives: int = Options.alternatives,
    hook: HookInput = None,
    **settings: Any,
) -> SearchResult:
    """The fastest safe plan. A strategy key pins a value or lists several. Raises NothingFitsError if there is none."""
    from planner.search.run import search as run

    options = Options(load_space(space, settings), per_stage_recompute, gap, time_limit_s, alternatives=alternatives)
    return run(load_job(source, settings, options.space), options, load_hook(hook))


def simulate(
    source: Source,
    folder: str | PathLike[str],
    *,
    ranks: str | Iterable[int] | None = None,
    detailed_micro_batches: int | None = None,
    hook: HookInput = None,
    **settings: Any,
) -> "Simulation":
    """Write one step's trace and memory timeline into `folder`. `ranks` are global: numbers, "0,8-11" or "all"."""
    from planner.report.simulation import write_simulation

    plan = load(source, **settings)
    return write_simulation(plan, folder, ranks=ranks, micro_batches=detailed_micro_batches, hook=load_hook(hook))


def export(source: Source, to: str | None = None, *, hook: HookInput = None, **settings: Any) -> Export:
    """The plan as a launcher's config; by default its own framework's."""
    plan = load(source, **settings)
    return registry.export(plan, to or plan.framework, load_hook(hook))
