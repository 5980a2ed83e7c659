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
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec.record import NonNegative, SizeOrZero, parse_value

if TYPE_CHECKING:
    from planner.evidence.learning import Learnt
    from planner.frameworks.editing.result import Applied
    from planner.questions.sizing import Sizing
    from planner.questions.why import Why
    from planner.report.views.simulation import Simulation
    from planner.trials.tuning.request import TuneResult
    from planner.trials.verify import Verification

Source = Input | Sequence[Input]
PathInput = str | PathLike[str]
HookInput = Hook | PathInput | None


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or 'cannot read or write'!s:.200}: {error.strerror or error}") from error


def _hook(given: HookInput) -> Hook | None:
    return load_hook(given if isinstance(given, Hook | None) else as_path(given))


def _space(given: SpaceInput, settings: Mapping[str, Any]) -> Space:
    return load_space(given if isinstance(given, Mapping | None) else as_path(given), settings)


def _optional(kind: Any, value: Any, name: str) -> Any:
    return None if value is None else parse_value(kind, value, name)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _as_typed(value: Any) -> Any:
    """As it would stand on the command line, so that both are read and checked by the same code."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={each}" for key, each in value.items())
    if isinstance(value, list | tuple | range):
        return ", ".join(map(str, value))
    return None if value is None else str(value)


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
        _space(space, settings),
        per_stage_recompute=parse_value(bool, per_stage_recompute, "per_stage_recompute"),
        gap=parse_value(NonNegative, gap, "gap"),
        time_limit_s=_optional(NonNegative, time_limit_s, "time_limit_s"),
        alternatives=parse_value(SizeOrZero, alternatives, "alternatives"),
    )
    return run(load_job(source, settings, options.space), options, _hook(hook))


@_own_errors()
def size(
    source: Source,
    *,
    tokens: float | str | None = None,
    price_per_gpu_hour: float | Sequence[float] | Mapping[str, float] | None = None,
    deadline_days: float | None = None,
    gpu_hours_per_failure: float | None = None,
    checkpoint_pause_s: float | None = None,
    restart_s: float | None = None,
    space: SpaceInput = None,
    time_limit_s: float | None = None,
    hook: HookInput = None,
    **settings: Any,
) -> "Sizing":
    """Time against cost, with a search for each `device`, `gpus` and `global_batch`. Each of those may be a list."""
    from planner.questions import sizing
    from planner.questions.sizing_request import GoalFlags, sizing_of

    settings = {key: value for key, value in settings.items() if value is not None}
    settings |= {key: _as_typed(settings[key]) for key in ("gpus", "global_batch") if key in settings}
    asked = GoalFlags(
        tokens=_as_typed(tokens),
        price_per_gpu_hour=_as_typed(price_per_gpu_hour),
        deadline=_as_typed(deadline_days),
        gpu_hours_per_failure=_as_typed(gpu_hours_per_failure),
        checkpoint_pause=_as_typed(checkpoint_pause_s),
        restart_time=_as_typed(restart_s),
    )
    options = Options(_space(space, settings), time_limit_s=_optional(NonNegative, time_limit_s, "time_limit_s"))
    loaded_hook = _hook(hook)
    grid, goal = sizing_of(source, settings, options.space, asked, loaded_hook)
    return sizing.size(grid, goal, options, loaded_hook)


@_own_errors()
def why(
    source: Source,
    *,
    space: SpaceInput = None,
    time_limit_s: float | None = None,
    hook: HookInput = None,
    **choice: Any,
) -> "Why":
    """Why a choice of strategy keys, such as `tp=8`, loses to the plan in `source`."""
    from planner.questions import why as question

    if not choice:
        raise InputError("name the choice, as in why(plan, tp=8)")
    typed = question.parse_choice(",".join(f"{key}={_as_typed(value)}" for key, value in choice.items()))
    options = Options(_space(space, {}), time_limit_s=_optional(NonNegative, time_limit_s, "time_limit_s"))
    return question.why(estimate(source, hook=hook), typed, options, _hook(hook))


@_own_errors()
def calibrate(
    evidence: "PathInput | Plan | Sequence[PathInput | Plan]",
    *,
    plan: Source = (),
    hook: HookInput = None,
    **settings: Any,
) -> "Learnt":
    """Learn a cluster from logs, traces, and plans with `measured`. `plan` fills in what they do not say."""
    from planner.evidence.calibrating import calibrate as run

    read = [each if isinstance(each, Plan) else as_path(each) for each in _listed(evidence)]
    return run(read, settings, plan=_listed(plan), hook=_hook(hook))


@_own_errors()
def apply(
    source: Source, file: PathInput, output: PathInput | None = None, *, hook: HookInput = None, **settings: Any
) -> "Applied":
    """Your own script or config, changed to the plan. Only the result's `save` writes: to `output`, or in place."""
    from planner.frameworks.apply import apply as edit
    from planner.inputs.caller import SETTINGS

    of_the_script = {key: settings.get(key) for key in SETTINGS}
    target = None if output is None else as_path(output)
    return edit(load(source, **settings), as_path(file), target, settings=of_the_script, hook=_hook(hook))


@_own_errors()
def verify(source: Source, **settings: Any) -> "Verification":
    """The plan's memory in a dry run of the framework's real step. It needs the extra `verify`."""
    from planner.trials.verify import verify as run

    return run(load(source, **settings))


@_own_errors()
def tune(
    source: Source,
    folder: PathInput,
    *,
    trials: int = 4,
    command: Sequence[str] = (),
    launcher: str = "auto",
    sbatch: Sequence[str] = (),
    budget_gpu_hours: float | None = None,
    dry_run: bool = False,
    space: SpaceInput = None,
    hook: HookInput = None,
    **settings: Any,
) -> "TuneResult":
    """Try a few plans for real, and settle on the fastest that was measured. The same call resumes."""
    from planner.trials.tuning.request import TuneOptions
    from planner.trials.tuning.run import tune as run

    options = TuneOptions(
        folder=as_path(folder),
        trials=parse_value(SizeOrZero, trials, "trials"),
        command=parse_value(tuple[str, ...], command, "command"),
        launcher=parse_value(str, launcher, "launcher"),
        sbatch=parse_value(tuple[str, ...], sbatch, "sbatch"),
        budget_gpu_hours=_optional(NonNegative, budget_gpu_hours, "budget_gpu_hours"),
        dry_run=parse_value(bool, dry_run, "dry_run"),
    )
    return run(_listed(source), settings, options, space=space, hook=_hook(hook))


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
    from planner.report.views.simulation import write_simulation

    if not isinstance(ranks, Iterable | None):
        raise InputError(f'ranks: expected a list of numbers, or text such as "0,8-11", not {ranks!r:.40}')
    plan = load(source, **settings)
    return write_simulation(plan, folder, ranks=ranks, micro_batches=detailed_micro_batches, hook=_hook(hook))


@_own_errors()
def export(source: Source, to: str | None = None, *, hook: HookInput = None, **settings: Any) -> Export:
    """The plan as a launcher's config; by default its own framework's."""
    plan = load(source, **settings)
    return exports.export(plan, plan.framework if to is None else parse_value(str, to, "to"), _hook(hook))
