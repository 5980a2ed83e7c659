"""What the readers share to warn of a setting that adds memory which a plan has no key for."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from planner.inputs.reading import Reading
from planner.inputs.settings import MORE_MEMORY, Settings
from simulator.errors import InputError
from simulator.layers.counts import stored_parameters
from simulator.layers.shard import FP32, WORD
from simulator.spec import GIB, Model

NEGLIGIBLE_GIB = 0.25
_UP_TO = "the real run needs up to"


def given_model(given: Settings) -> Model | None:
    """None if no input has given a whole one. What is wrong with it is reported when the plan is completed."""
    values: Mapping[str, Any] | None = given.peek("model")
    with suppress(InputError):
        return Model.parse(values, "model") if values else None
    return None


def parameters_of(model: Model | None) -> float:
    return stored_parameters(model) if model else math.inf


def layer_parameters(model: Model) -> float:
    """Those of all the layers together: without the embedding and the head."""
    return stored_parameters(model) - model.vocab * model.hidden * (1 if model.tied_embeddings else 2)


def weight_width(given: Settings) -> int:
    """Bytes of one gathered weight, or of its gradient."""
    return FP32 if given.word("job.precision") == "fp32" else WORD


def with_a_figure(notes: Iterable[str]) -> list[str]:
    """Those of a plan's notes that `warn_of_bytes` has put a figure on."""
    return [note for note in notes if _UP_TO in note]


def warn_of_bytes(reading: Reading, setting: str, cause: str, added_bytes: float) -> None:
    """`added_bytes` is an upper figure for one GPU, and infinite if there is none."""
    if added_bytes < NEGLIGIBLE_GIB * GIB:
        return
    effect = MORE_MEMORY if math.isinf(added_bytes) else f"{_UP_TO} {added_bytes / GIB:.1f} GiB more"
    reading.warn_of_more_memory(setting, f"{cause} ({effect})")
