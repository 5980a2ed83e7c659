"""The export formats, and the checks that a plan passes on its way to any of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from planner import catalog
from planner.frameworks.registry import FRAMEWORKS
from planner.frameworks.writing.target import Export, Run, Target, effective_job
from planner.frameworks.writing.text import uneven_nodes
from planner.frameworks.writing.tf32 import tf32_notes
from planner.plan import Plan
from planner.scenarios import corrected, scenario_of
from searchspaces.rules import job_objections, objections, rules_of, without_idle_overlaps
from searchspaces.rules.torchtitan import FIRST_WITHOUT_TOML
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.spec import Framework
from simulator.spec.record import suggest
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction


class _Formats(Mapping[str, Target]):
    """Every framework's formats, by name. A format's module is imported when it is first asked for."""

    def __init__(self) -> None:
        self._homes = {name: support for support in FRAMEWORKS for name in support.formats}

    def __getitem__(self, name: str) -> Target:
        support = self._homes[name]
        target: Target = support.load(support.formats[name])
        return target

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._homes))

    def __len__(self) -> int:
        return len(self._homes)


FORMATS = _Formats()
SCRIPTS = ("torchrun", "slurm")  # each wraps the format of the plan's framework
TARGETS = (*FORMATS, *SCRIPTS)


def own_format(framework: Framework) -> str | None:
    """The format in which a framework's assumed release is configured."""
    if framework.name == "torchtitan" and framework.is_before(FIRST_WITHOUT_TOML):
        return "torchtitan-toml"
    return framework.name if framework.name in FORMATS else None


def job_refusals(scenario: Scenario) -> list[str]:
    """What the framework or its own export would refuse of the model or the job, whatever the strategy."""
    name = own_format(scenario.framework)
    return [*(FORMATS[name].refusals(scenario) if name else ()), *job_objections(scenario)]


def export_cautions(plan: Plan, hook: Hook | None = None) -> list[str]:
    if plan.framework not in FORMATS or not (reasons := job_refusals(scenario_of(plan, hook))):
        return []
    return [f"`planner export --to {plan.framework}` will refuse this job: {'; '.join(reasons)}"]


def first_format(plan: Plan, hook: Hook | None) -> str | None:
    """The first of the framework's own formats that can express the plan."""
    for name in (name for name in FORMATS if plan.framework in (name, name.partition("-")[0])):
        with suppress(InputError):
            checked(plan, name, hook)
            return name
    return None


def export(plan: Plan, target: str, hook: Hook | None = None) -> Export:
    """The plan in a launcher's format, or an InputError that lists what the launcher cannot express."""
    name = target.strip().lower()
    if name in catalog.names("frameworks") and name not in FORMATS:
        raise InputError(f"{name} has no launcher of its own; give --to with one of {', '.join(TARGETS)}")
    if name not in TARGETS:
        raise InputError(f"there is no launcher named {target!r}; {suggest(name, TARGETS)}")
    own = own_format(catalog.framework(plan.framework, plan.framework_version))
    if name == plan.framework and own:
        name = own
    if name in FORMATS:
        run, warnings = checked(plan, name, hook)
        written = FORMATS[name].write(run)
    else:
        from planner.frameworks.writing import scripts

        inner = own or "megatron"
        if (start := FORMATS[inner].start) is None:
            raise InputError(f"{inner} does not run under torchrun; export its config with --to {inner}")
        run, warnings = checked(plan, inner, hook)
        written = scripts.STARTERS[name](run, start(run))
    return replace(written, warnings=(*warnings, *written.warnings))


def checked(plan: Plan, name: str, hook: Hook | None) -> tuple[Run, list[str]]:
    """The plan as a format accepts it, and warnings about it."""
    writer = FORMATS[name]
    writer = replace(writer, framework=writer.framework_for.get(plan.framework, writer.framework))
    is_own_framework = plan.framework == writer.framework
    version = writer.version or (plan.framework_version if is_own_framework else None)
    scenario = scenario_of(plan.replace(framework=writer.framework, framework_version=version), hook)
    strategy = checked_strategy(scenario, plan.chosen)
    if not is_own_framework:  # its figures are void anyway
        strategy = without_idle_overlaps(scenario, strategy)
    run = Run(replace(scenario, job=effective_job(scenario)), strategy)
    ruled_out = objections(scenario, strategy)
    if reasons := [*writer.refusals(scenario), *ruled_out, *writer.objections(run)]:
        advice = f". `planner search --framework {writer.framework}` plans within its rules" if ruled_out else ""
        raise InputError(f"{name} cannot express this plan: {'; '.join(reasons)}{advice}{plan.doubt()}")
    warnings = [uneven] if (uneven := uneven_nodes(run)) else []
    warnings += tf32_notes(run)
    if not is_own_framework:
        warnings.append(
            f"the plan's figures are for {plan.framework}; "
            f"`planner estimate --framework {writer.framework}` gives those for this export"
        )
    elif plan.framework_version not in (None, scenario.framework.version):
        warnings.append(
            f"the plan's figures are for {plan.framework_version}, and this is {scenario.framework.version}"
        )
    for overlap, why in rules_of(writer.framework).idle_overlaps(scenario, strategy).items():
        if getattr(strategy, overlap) and strategy.gpus > 1:
            warnings.append(f"expect no gain from {overlap}: {why}")
    predicted = predict(scenario, strategy)
    if is_own_framework:
        predicted = corrected(plan, strategy, predicted, hook)
    return run, [*warnings, *memory_warnings(predicted, scenario)]


def memory_warnings(predicted: Prediction, scenario: Scenario) -> list[str]:
    warnings = []
    if not predicted.fits:
        warnings.append(f"the plan does not fit in the memory of {scenario.device.name}; `planner estimate` says why")
    elif predicted.overfills_host:
        warnings.append(
            f"the plan offloads {predicted.host_memory_gib:,.0f} GiB, which does not fit in a node's memory"
        )
    elif not predicted.safe:
        warnings.append("the plan fits, but with less memory to spare than its margin")
    if predicted.fits and predicted.fails_to_resume:
        warnings.append(
            f"resuming from a checkpoint needs {predicted.resume_needed_gib:.1f} GiB and will fail, "
            "unless you load only the weights"
        )
    return warnings
