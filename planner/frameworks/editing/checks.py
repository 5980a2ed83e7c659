"""What is checked before a file is edited, and what must hold when it is read back."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from planner.frameworks.editing.draft import Uneditable
from planner.frameworks.editing.stated import Stated, choices, differences
from planner.frameworks.export import FORMATS, memory_warnings
from planner.frameworks.scripts.agreement import is_from_branches
from planner.frameworks.transformers.write_attention import document_notes
from planner.frameworks.writing.target import Run
from planner.frameworks.writing.tf32 import tf32_notes
from planner.inputs.added_memory import with_a_figure
from planner.plan import Plan
from planner.scenarios import corrected
from searchspaces.rules import objections
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy
from simulator.step.estimate import predict

# A file must read back with the plan's strategy and these. Any other key is one that its format may not hold.
_ESSENTIAL_JOB_KEYS = ("job.seq_len", "job.global_batch", "job.precision", "job.lora_rank", "cluster.gpus")
_SPLIT_OF_WEIGHTS = [f"strategy.{key}" for key in ("tp", "pp", "vpp", "ep", "etp", "layers_per_stage")]
_CHANGE_THE_TRAINING = (
    *("job.seq_len", "job.global_batch", "job.precision", "job.fp8_recipe", "job.optimizer"),
    *("job.lora_rank", "job.lora_targets", "job.base_weights", "job.master_weights"),
)


def _objections(run: Run, formats: Iterable[str | None]) -> list[str]:
    reasons = objections(run.scenario, run.strategy, to_export=False)
    for name in filter(None, formats):
        reasons += [*FORMATS[name].refusals(run.scenario), *FORMATS[name].objections(run)]
    return reasons


def check_allowed(wanted: Run, own: Run, formats: list[str | None]) -> None:
    """What the file does already is no objection: its own code evidently allows it."""
    framework = wanted.scenario.framework.name
    formats = [name for name in formats if name and FORMATS[name].framework == framework]
    try:
        checked_strategy(own.scenario, own.strategy)
    except InputError:  # the rules judge only what adds up
        usual = [reason for name in formats if name for reason in FORMATS[name].refusals(own.scenario)]
    else:
        usual = _objections(own, formats)
    if reasons := [reason for reason in _objections(wanted, formats) if reason not in usual]:
        raise InputError(
            f"it cannot express this plan: {'; '.join(dict.fromkeys(reasons))}. "
            "A search with this file as its input plans within its framework's rules"
        )


def starting_notes(plan: Plan, wanted: Run, own: Run, hook: Hook | None) -> list[str]:
    notes = []
    framework = wanted.scenario.framework.name
    predicted = predict(wanted.scenario, wanted.strategy)
    if plan.framework == framework:
        predicted = corrected(plan, wanted.strategy, predicted, hook)
    else:
        notes.append(f"the plan's figures are for {plan.framework}, and the file is for {framework}")
    notes += memory_warnings(predicted, wanted.scenario)
    changed = differences(own, wanted)
    trained = [f"{key} from {changed[key][0]} to {changed[key][1]}" for key in _CHANGE_THE_TRAINING if key in changed]
    if trained:
        notes.append(f"the plan also changes what is trained: {', '.join(trained)}")
    notes += tf32_notes(wanted)
    if wanted.scenario.framework.hugging_face and "job.document_tokens" in changed:
        notes += document_notes(wanted.model, wanted.job)
    if framework in ("megatron", "mindspeed"):
        notes += _checkpoint_notes(own, wanted)
    if framework == "deepspeed" and wanted.strategy.tp > 1:
        notes.append("TP splits the logits, so your training code must use the model's own loss, by passing `labels`")
    return notes


def _checkpoint_notes(own: Run, wanted: Run) -> list[str]:
    """Megatron's default format can be loaded under any layout, unless FSDP comes or goes. MindSpeed's cannot."""
    if (own.strategy.zero >= 2) != (wanted.strategy.zero >= 2):
        levels = "2,3" if own.strategy.zero >= 2 else "0,1"
        return [
            "Megatron FSDP has a checkpoint format of its own, so a checkpoint must be converted to resume from it; "
            f"a search with --zero {levels} keeps the format"
        ]
    reshards = not differences(own, wanted).keys().isdisjoint(_SPLIT_OF_WEIGHTS)
    if reshards and wanted.scenario.framework.name == "mindspeed":
        return ["the weights are split differently now, so a checkpoint must be converted to resume from it"]
    return []


def _is_essential(key: str) -> bool:
    return key in _ESSENTIAL_JOB_KEYS or (key.startswith("strategy.") and not key.startswith("strategy.overlap_"))


def _without_router_type(model: Mapping[str, Any]) -> dict[str, Any]:
    """A fused dispatcher takes only an fp32 router, so that comes and goes with it."""
    numerics = {key: value for key, value in (model.get("numerics") or {}).items() if key != "router_fp32"}
    return {**model, "numerics": numerics}


def check_same_model(before: Stated, after: Stated) -> None:
    """Some flags count layers by their place, so a new split could change what is built."""
    old = _without_router_type(before.model)
    new = _without_router_type(after.model)
    if changed := [key for key in {**old, **new} if old.get(key) != new.get(key)]:
        raise Uneditable(f"the result would build another model, with other {', '.join(changed)}")


def remaining_notes(stated: Stated, own: Run, wanted: Run, only_held: Collection[str]) -> list[str]:
    """What the user must still see to. Raises Uneditable if the edited file is not the plan."""
    left = differences(own, wanted)
    unsaid = [key for key in left if key in stated.plan.assumed or not _is_essential(key)]
    unsaid += [key for key in left if only_held and key not in only_held]
    if wrong := [key for key in left if key not in unsaid]:
        readings = "; ".join(f"{key} {_shown(left[key][0])}, not {_shown(left[key][1])}" for key in wrong)
        raise Uneditable(f"the result would read back with {readings} (the format may have no way to say that)")
    for key, why in stated.unknown.items():
        if is_from_branches(why) and key != "cluster.gpus":
            raise Uneditable(f"{key} stays unknown ({why}); --arg and --env choose the branch to edit")
    planned = choices(wanted)
    elsewhere = [f"{key} {_shown(planned[key])}" for key in dict.fromkeys([*stated.unknown, *unsaid]) if key in planned]
    # Under the plan's sharding, a size that the file has always had may start to count.
    added_memory = with_a_figure(stated.plan.notes)
    if not elsewhere:
        return added_memory
    note = f"the plan assumes what the file does not say: {', '.join(elsewhere)}"
    lacking = [
        key.partition(".")[2] for key in dict.fromkeys(unsaid) if key.startswith("strategy.") and planned[key] is True
    ]
    if lacking:
        note += f". A search with {' '.join('--no-' + key.replace('_', '-') for key in lacking)} plans without that"
    return [*added_memory, note]


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return str(value).lower()
