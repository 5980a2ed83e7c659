"""Traces a model of any type that transformers has: `python -m ... RESULT`, with the config on standard input.

The model is built on fake tensors, which have shapes and no data, and its forward is watched three times: at two
lengths, to tell what grows with the tokens from what grows with their pairs, and with its weights frozen, as for LoRA.
Only transformers' own classes are built. Code that a config names is never imported.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from planner.frameworks.tracing import kernels
from planner.frameworks.transformers.trace_recorder import LayerRecord, Recorder
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS
from simulator.spec.traced import PerSequence, Traced, TracedLayer, TracedMatrix

SHORT = 256  # tokens; a multiple of the chunks that recurrent layers pad to
LONG = 2 * SHORT
ATTENTION = "traced"  # a name with no mask builder, as flash attention needs no mask
# These name code or kernels to fetch, or describe a checkpoint and not the model.
LEFT_OUT = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation", "custom_pipelines")


def _without_foreign_code(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    kept = {key: value for key, value in values.items() if not (key in LEFT_OUT or key.startswith("_"))}
    return {key: _without_foreign_code(value) for key, value in kept.items()}


def _config(values: dict[str, Any]) -> Any:
    values = _without_foreign_code(values)
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no such model either, and remote code is never run"
        )
    config = transformers.AutoConfig.for_model(**values)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError("transformers builds no causal language model from it")
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
        raise InputError(f"it has more than {MAX_LAYERS} layers")
    return config


def _build(config: Any) -> Any:
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    options = {"attn_implementation": ATTENTION if model_class._supports_attention_backend else "eager"}
    if model_class._can_set_experts_implementation():
        options["experts_implementation"] = "grouped_mm"
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=False, **options
        )
    model.tie_weights()
    model.enable_input_require_grads()  # so that frozen layers still pass gradients on
    return model.train()


def _decoder_layers(model: Any) -> list[Any]:
    """The longest list of modules that gradient checkpointing would wrap one by one."""
    names = set(model._no_split_modules or ())
    stacks = [
        list(module)
        for module in model.get_decoder().modules()
        if isinstance(module, torch.nn.ModuleList)
        and all(isinstance(each, GradientCheckpointingLayer) or type(each).__name__ in names for each in module)
    ]
    if not any(stacks):
        raise InputError("its layers could not be found")
    return max(stacks, key=len)


def _watch(model: Any, layers: list[Any], tokens: int, *, frozen: bool) -> list[LayerRecord]:
    recorder = Recorder(model, layers, tokens)
    transformers.AttentionInterface.register(ATTENTION, recorder.on_attention)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not frozen)
    with recorder.watching():
        model(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
    return recorder.records


def _per_sequence(at_short: float, at_long: float) -> PerSequence:
    """Solves a n + b n^2 at the two lengths. A part that does not grow at all makes b negative, and counts under a."""
    per_pair = max(0.0, (at_long / LONG - at_short / SHORT) / (LONG - SHORT))
    return PerSequence(per_token=max(0.0, at_long / LONG - per_pair * LONG), per_pair=per_pair)


def _matrix_weights(matrix: TracedMatrix) -> int:
    return matrix.experts * matrix.outputs * (matrix.inputs + 1 if matrix.bias else matrix.inputs)


def _layer(module: Any, short: LayerRecord, long: LayerRecord, frozen: LayerRecord) -> TracedLayer:
    matrices = long.finished_matrices()
    other_parameters = sum(each.numel() for each in module.parameters()) - sum(map(_matrix_weights, matrices))
    if other_parameters < 0:
        raise InputError("its layers share weights, or use them more than once")
    saved = _per_sequence(short.saved_bytes, long.saved_bytes)
    frozen_per_token = max(0.0, frozen.saved_bytes / LONG - saved.per_pair * LONG)
    return TracedLayer(
        name="",
        matrices=matrices,
        attention=tuple(long.attention),
        parameters=other_parameters,
        launches=long.launches,
        flops=_per_sequence(short.flops, long.flops),
        moved_bytes=_per_sequence(short.moved_bytes, long.moved_bytes),
        saved_bytes=saved,
        frozen_saved_bytes=saved.replace(per_token=frozen_per_token),
    )


def trace(values: dict[str, Any]) -> dict[str, Any]:
    """The keys of our `Model`. It patches torch's kernels for good."""
    config = _config(values)
    kernels.install()
    transformers.AttentionInterface.register(ATTENTION, None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = _build(config)
        modules = _decoder_layers(model)
        short = _watch(model, modules, SHORT, frozen=False)
        long = _watch(model, modules, LONG, frozen=False)
        frozen = _watch(model, modules, LONG, frozen=True)
    layers = list(map(_layer, modules, short, long, frozen))
    names = {layer: f"traced_{index}" for index, layer in enumerate(dict.fromkeys(layers))}

    vocab, hidden = model.get_input_embeddings().weight.shape
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    in_layers = sum(each.numel() for each in torch.nn.ModuleList(modules).parameters())
    if in_layers != sum(each.numel() for module in modules for each in module.parameters()):
        raise InputError("its layers share weights")
    at_ends = (1 if tied else 2) * vocab * hidden + hidden  # with the last norm
    traced = Traced(
        model_type=values["model_type"],
        transformers=transformers.__version__,
        layers=tuple(layer.replace(name=name) for layer, name in names.items()),
        outer_parameters=max(0, sum(each.numel() for each in model.parameters()) - in_layers - at_ends),
    )
    attention = next((call for layer in layers for call in layer.attention), None)
    return {
        "layers": len(layers),
        "hidden": hidden,
        "ffn_hidden": hidden,  # nothing reads it
        "heads": attention.heads if attention else 1,
        "kv_heads": attention.kv_heads if attention else 1,
        "head_dim": attention.qk_dim if attention else hidden,
        "vocab": vocab,
        "tied_embeddings": tied,
        "layer_pattern": [names[layer] for layer in layers],
        "traced": traced.to_dict(),
    }


def main(result_file: str) -> None:
    result: dict[str, Any]
    try:
        result = {"model": trace(json.load(sys.stdin))}
    except InputError as error:
        result = {"refused": str(error)}
    except Exception as error:  # each model's code has errors of its own, above all where shapes depend on data
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        result = {"refused": f"its code does not run on fake tensors ({cause[:200]})"}
    Path(result_file).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
