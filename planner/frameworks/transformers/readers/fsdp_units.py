"""FSDP's settings under which it holds more than the estimate's two layers. At worst that is the whole model."""

from collections.abc import Sequence
from contextlib import suppress

from planner import catalog
from planner.inputs.added_memory import given_model, layer_parameters, parameters_of, warn_of_bytes, weight_width
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings

LAUNCHERS_SMALLEST_UNIT = 100_000_000  # parameters: the default of `accelerate launch --fsdp_min_num_params`


def warnings(config: Settings, words: Sequence[str], is_launchers: bool, given: Settings) -> Reading:
    """`config` is Accelerate's if `is_launchers`, and else the Trainer's, beside the `words` of its `fsdp`."""
    reading = Reading({})
    if not given.count_or_zero("strategy.zero"):
        return reading
    model = given_model(given)
    weight_bytes = weight_width(given) * parameters_of(model)
    is_old_trainer = not is_launchers and _is_transformers_4(given)
    whole = "so FSDP gathers the whole model and its gradients at once, where the estimate assumes a layer"

    if is_old_trainer and words and "true" not in words and "auto_wrap" not in words:
        cause = f"before transformers 5 fsdp wraps nothing without the word auto_wrap, {whole}"
        warn_of_bytes(reading, "fsdp", cause, 2 * weight_bytes)
    with suppress(Unknown):
        smallest = config.number("min_num_params", default=LAUNCHERS_SMALLEST_UNIT if is_launchers else 0)
        wraps_by_size = is_old_trainer or config.word("auto_wrap_policy") == "size_based_wrap"
        if wraps_by_size and model and smallest > layer_parameters(model) / model.layers:
            name = config.spell("min_num_params")
            warn_of_bytes(reading, name, f"{name} is {smallest:g}, more than a layer has, {whole}", 2 * weight_bytes)
    with suppress(Unknown):
        version = config.count("version", default=1 if is_launchers or is_old_trainer else 2)
        if version == 1 and not config.on("limit_all_gathers", default=True):
            name = config.spell("limit_all_gathers")
            cause = f"{name} is off, so FSDP1 may gather any number of layers ahead, where the estimate assumes one"
            warn_of_bytes(reading, name, cause, weight_bytes)
    return reading


def _is_transformers_4(given: Settings) -> bool:
    version = given.word("framework_version") or None
    return catalog.framework("transformers", version).is_before("5.0")
