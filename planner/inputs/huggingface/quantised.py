"""Checkpoints that are stored quantised. transformers loads them so, whatever the training script asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner.inputs.defaults import is_hugging_face
from planner.inputs.reading import Reading
from planner.inputs.settings import DIFFERS

KEY = "quantization_config"
BITSANDBYTES = ("nf4", "int8")


def stored_type(config: Mapping[str, Any]) -> str | None:
    """bitsandbytes' types by their names in `base_weights`, and any other by its method. Its fp4 is as wide as nf4."""
    section = config.get(KEY)
    if not section or not isinstance(section, Mapping):
        return None
    if section.get("load_in_4bit") is True:
        return "nf4"
    if section.get("load_in_8bit") is True:
        return "int8"
    return str(section.get("quant_method") or "an unknown method")[:40]


def with_stored_type(reading: Reading) -> Reading:
    """The merged inputs, with the checkpoint's type as that of the frozen weights, or else with a doubt."""
    stored = reading.quantisation
    job = reading.values.get("job", {})
    # Other frameworks take only the shape from the config. Only a plan, and no trainer's file, states bf16.
    if not stored or not is_hugging_face(str(reading.values.get("framework"))) or job.get("base_weights") == "bf16":
        return reading
    has_adapters = str(job.get("lora_rank") or 0) != "0"
    if has_adapters and stored in BITSANDBYTES:
        return replace(reading, values={**reading.values, "job": {**job, "base_weights": stored}})
    if stored in BITSANDBYTES:
        note = f"the model's {KEY} stores it in {stored}, which trains only with adapters; it is priced unquantised"
    else:
        note = f"not modelled: the model's {KEY}, with {stored} ({DIFFERS})"
    return replace(reading, notes=[*reading.notes, note], doubts=[*reading.doubts, KEY])
