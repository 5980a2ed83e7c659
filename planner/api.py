"""The public functions. They print nothing, and import a solver or a plotting library only when they need it.

`source` is what the command line takes as INPUT, or a mapping, a Plan, or a list of these. `settings` are its flags,
with underscores: `device="a100"`, `gpus=64`, `tp=4`, `margin_gib=2`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING, Any

from planner.files import as_path
from planner.frameworks import export as exports
from planner.frameworks.writing.target import Export
from planner.inputs.hooks import load_hook
from planner.inputs.loading import Input, complete, gather
from planner.optimize.request import SpaceInput, load_job, load_space
from planner.optimize.result import Options, SearchResult
from planner.plan import Plan
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec.record import NonNegative, SizeOrZero, parse_value

if TYPE_CHECKING:
    from planner.report.simulation import Simulation

Source = Input | Sequence[Input]
HookInput = Hook | str | PathLike[str] | None


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or 'cannot read or write'!s:.200}: {error.strerror or error}") from error


def _hook(given: HookInput) -> Hook | None:
    return load_hook(given if isinstance(given, Hook | None) else as_path(given))


@_own_errors()
def load(source: Source, **settings: Any) -> Plan:
    """Read a plan, and fill in what it leaves open."""
    return complete(gather(source, settings))


@_own_errors()
def estimate(source: Source, *, hook: HookInput = None, **settings: Any) -> Plan:
    """The plan with `predicted`, and with `objections` if its framework would refuse it."""
    return priced(load(source, **settings), _hook(hook))


@_own_errors()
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
    from planner.optimize.run import search as run

    options = Options(
        load_space(space if isinstance(space, Mapping | None) else as_path(space), settings),
        per_stage_recompute=parse_value(bool, per_stage_recompute, "per_stage_recompute"),
        gap=parse_value(NonNegative, gap, "gap"),
        time_limit_s=None if time_limit_s is None else parse_value(NonNegative, time_limit_s, "time_limit_s"),
        alternatives=parse_value(SizeOrZero, alternatives, "alternatives"),
    )
    return run(load_job(source, settings, options.space), options, _hook(hook))


@_own_errors()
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

    if not isinstance(ranks, Iterable | None):
        raise InputError(f'ranks: expected a list of numbers, or text such as "0,8-11", not {ranks!r:.40}')
    plan = load(source, **settings)
    return write_simulation(plan, folder, ranks=ranks, micro_batches=detailed_micro_batches, hook=_hook(hook))


@_own_errors()
def export(source: Source, to: str | None = None, *, hook: HookInput = None, **settings: Any) -> Export:
    """The plan as a launcher's config; by default its own framework's."""
    plan = load(source, **settings)
    return exports.export(plan, plan.framework if to is None else parse_value(str, to, "to"), _hook(hook))
