"""The JSON Schema of a plan as users may write it, for editors. `make schema` saves it."""

import sys
from pathlib import Path
from typing import Any

from planner import catalog
from planner.files import write_data
from planner.inputs.native import IGNORED
from planner.plan import Plan
from simulator.schedules import SCHEDULES

_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\s*\+?[0-9.][0-9._]*([eE][-+]?[0-9]+)?\s*([gG]([iI]?[bB])?)?\s*$"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}


def plan_schema() -> dict[str, Any]:
    schema = Plan.model_json_schema()
    records = schema.pop("$defs")
    del records["Prediction"], records["RankMemory"], schema["required"]
    for name in ("Model", "Cluster", "Job"):  # flags, defaults or another input may supply any key
        del records[name]["required"]
    records["Device"]["if"] = {"not": {"required": ["like"]}}
    records["Device"]["then"] = {"required": records["Device"].pop("required")}
    records["Strategy"]["properties"]["schedule"]["examples"] = list(SCHEDULES)
    keys = schema["properties"]
    keys["framework"]["examples"] = list(catalog.names("frameworks"))
    keys["model"] = {"anyOf": [keys["model"], {"type": "string", "description": "A preset's name, or a file"}]}
    keys |= {key: {"description": "Ignored on reading"} for key in IGNORED}
    for record in (schema, *records.values()):
        record["properties"] = {
            key: _as_typed(value, optional=key not in record.get("required", ()))
            for key, value in record["properties"].items()
        }
    schema["properties"] |= {key: {"$ref": f"#/$defs/Model/properties/{key}"} for key in records["Model"]["properties"]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "$defs": records | {"NumberAsText": _NUMBER_AS_TEXT},
    }


def _as_typed(schema: dict[str, Any], *, optional: bool = False) -> dict[str, Any]:
    """Also accept null for an absent key, a number in quotes or as 4e3, and a list as text with commas."""
    notes: dict[str, Any] = {key: schema[key] for key in ("description", "default", "examples") if key in schema}
    forms = _forms(schema) + [{"type": "null"}] * optional
    if {} in forms:
        return notes
    distinct = [form for index, form in enumerate(forms) if form not in forms[:index]]
    return notes | ({"anyOf": distinct} if distinct[1:] else distinct[0])


def _forms(schema: dict[str, Any]) -> list[dict[str, Any]]:
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [form for member in members for form in _forms(member)]
    dropped = ("title", "description", "default", "examples")
    form = {key: value for key, value in schema.items() if key not in (*dropped, *_BOUNDS)}
    form |= {name: schema[key] for key, name in _BOUNDS.items() if key in schema}  # a field's own, narrower bounds
    if form.get("type") in ("integer", "number"):
        return [form, {"$ref": "#/$defs/NumberAsText"}]
    if form.get("type") == "array":
        commas = [] if "$ref" in form["items"] else [{"type": "string"}]
        return [form | {"items": _as_typed(form["items"])}, *commas]
    return [form]


if __name__ == "__main__":
    write_data(Path(sys.argv[1]), plan_schema())
