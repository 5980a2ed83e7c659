"""The planner's own YAML and JSON: a plan, some of its sections, or a model's keys at top level."""

from collections.abc import Mapping
from typing import Any

from planner.inputs.reading import Reading, Source
from planner.inputs.refusals import FEWEST_TO_REFUSE, STATE_IT_WITH_FLAGS
from planner.plan import SECTION_OF, SECTIONS, Plan
from simulator.errors import InputError
from simulator.spec import Model
from simulator.spec.record import suggest

# What the planner works out afresh, and an editor's pointer to the schema.
IGNORED = ("predicted", "objections", "advice", "explain", "$schema")


def is_own(source: Source) -> bool:
    """Whether the file has only our keys. Other tools have a `model` section too, so its keys count as well."""
    if source.suffix not in (".yaml", ".yml", ".json"):
        return False
    known = {*Plan.model_fields, *Model.model_fields, *IGNORED}
    return source.keys_at() <= known and source.keys_at("model") <= Model.model_fields.keys()


def read(source: Source) -> Reading:
    """For a file that is ours, or that no other reader knows."""
    _refuse_if_mostly_unknown(source)
    return read_mapping(source.data)


def _refuse_if_mostly_unknown(source: Source) -> None:
    """A plan with a typo gets the name of its wrong key. Another tool's config would get little from that."""
    keys = [*source.keys_at(), *source.keys_at("model")]
    ours = {*Plan.model_fields, *Model.model_fields, *SECTION_OF, *IGNORED}
    unknown = sorted(str(key)[:60] for key in keys if key not in ours)
    if len(unknown) < FEWEST_TO_REFUSE or 2 * len(unknown) < len(keys):
        return
    # A model that is written with names such as num_layers is better told ours.
    sizes = [key for key in unknown if set(key.split("_")) & {"layers", "hidden", "heads", "vocab"}]
    if 2 * len(sizes) <= len(unknown):
        raise InputError(
            f"not in a format that the planner reads: it has {', '.join(unknown[:3])}\n{STATE_IT_WITH_FLAGS}"
        )


def _about_unknown(key: str) -> str:
    hint = suggest(key, [*Plan.model_fields, *Model.model_fields])
    if not hint.startswith("did you mean"):
        hint = "a plan has the sections model, cluster, job and strategy"
    return f"unknown key {key[:80]!r}; {hint}"


def read_mapping(data: Any) -> Reading:
    if not isinstance(data, Mapping) or not data:
        raise InputError("expected a plan or a model, as keys and values")
    values: dict[str, Any] = {}
    model: dict[str, Any] = {}
    plan_keys = Plan.model_fields
    for key, value in data.items():
        if key in IGNORED:
            continue
        if key not in plan_keys and key not in Model.model_fields:
            if key in SECTION_OF:
                raise InputError(f"{key} belongs in the `{SECTION_OF[key]}` section")
            raise InputError(_about_unknown(str(key)))
        if value is not None:
            (values if key in plan_keys else model)[key] = value
    if model and "model" in values:
        raise InputError(f"{next(iter(model))!r} stands beside `model`; move it into that section")
    for section in SECTIONS:
        if not isinstance(values.get(section, {}), Mapping):
            raise InputError(f"{section}: expected keys and values")
    for key in ("assumed", "notes", "doubts"):
        if not isinstance(lines := values.get(key, []), list | tuple) or not all(isinstance(x, str) for x in lines):
            raise InputError(f"{key}: expected a list of text")
    notes = list(values.pop("notes", ()))
    doubts = list(values.pop("doubts", ()))
    return Reading({**values, "model": model} if model else values, notes, doubts=doubts)
