"""nanotron's YAML. Defaults are those of nanotron 0.4; the keys that later commits added are read too."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from planner.inputs.accounting import account
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import Settings
from planner.inputs.stages import uneven
from simulator.spec.record import MAX_LAYERS

MODEL = "model.model_config"
_ONLY_IN_ITS_PARALLELISM = {"pp_engine", "tp_mode", "tp_linear_async_communication"}
_ONLY_IN_ITS_TOKENS = {"batch_accumulation_per_replica", "sequence_length"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_SCHEDULES = {"afab": "gpipe", "1f1b": "1f1b"}
_SPLITS_THE_SEQUENCE = {"all_reduce": False, "reduce_scatter": True}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
# Its LlamaConfig's.
_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}


def read(source: Source) -> Reading | None:
    parallelism = source.keys_at("parallelism")
    has_degrees = {"dp", "pp", "tp"} <= parallelism and source.keys_at("model", "model_config")
    if not (has_degrees or parallelism & _ONLY_IN_ITS_PARALLELISM or source.keys_at("tokens") >= _ONLY_IN_ITS_TOKENS):
        return None
    file = Settings(source.data)
    return replace(_read(file, {}), refine=lambda given: _read(file, given.get("model", {})))


def _read(file: Settings, given_model: dict[str, Any]) -> Reading:
    split = file.section("parallelism")
    reading = Reading({"framework": "nanotron"})
    _fill_model(reading, file)
    model = Settings(given_model or reading.values.get("model", {}))

    def degree(name: str) -> int:
        return split.count(name, default=1)

    def gpus() -> int:
        return split.need("dp") * degree("tp") * degree("pp") * degree("context_parallel_size") * ep()

    def ep() -> int:
        return degree("expert_parallel_size")

    def schedule() -> str | None:
        return split.choice("pp_engine", _SCHEDULES, "afab") if degree("pp") > 1 else None

    reading.count_micro_batches(lambda: file.need("tokens.batch_accumulation_per_replica"))
    reading.fill("cluster", gpus=gpus)
    reading.fill(
        "strategy",
        tp=lambda: degree("tp"),
        pp=lambda: degree("pp"),
        cp=lambda: degree("context_parallel_size"),
        ep=ep,
        schedule=schedule,
        micro_batch=lambda: file.need("tokens.micro_batch_size"),
        sequence_parallel=lambda: split.choice("tp_mode", _SPLITS_THE_SEQUENCE, "all_reduce"),
        zero=lambda: file.count("optimizer.zero_stage", default=0, least=0, most=3),
        overlap_tp=lambda: split.on("tp_linear_async_communication"),
        layers_per_stage=lambda: _balanced_split(model, split.count("pp", default=1, most=MAX_LAYERS)),
        recompute_layers=lambda: "all" if split.on("recompute_layer") else 0,
    )
    reading.fill(
        "job",
        seq_len=lambda: file.need("tokens.sequence_length"),
        precision=lambda: file.choice("model.dtype", _PRECISIONS, "bfloat16"),
        grad_dtype=lambda: "fp32" if file.on("optimizer.accumulate_grad_in_fp32", default=True) else "bf16",
        # The same switch makes the fp32 copy of the weights.
        master_weights=lambda: None if file.on("optimizer.accumulate_grad_in_fp32", default=True) else "none",
        fused_cross_entropy=lambda: False,
    )
    account(reading, file, "nanotron")
    return reading


def _fill_model(reading: Reading, file: Settings) -> None:
    config = file.section(MODEL).with_defaults(_DEFAULTS)
    if not file.has(MODEL) or config.on("is_starcoder2_config") or config.has("is_mamba_config", "d_model"):
        config.accept(*map(str, config.values))
        reading.unknown["model"] = "of nanotron's models, only Llama and Qwen2 are read"
        return
    is_qwen2 = config.on("is_qwen2_config")
    reading.fill(
        "model",
        name=lambda: str(file.peek("general.project") or "model"),
        layers=lambda: config.need("num_hidden_layers", most=MAX_LAYERS),
        hidden=lambda: config.need("hidden_size"),
        ffn_hidden=lambda: config.need("intermediate_size"),
        heads=lambda: config.need("num_attention_heads"),
        kv_heads=lambda: config.count("num_key_value_heads"),
        vocab=lambda: config.need("vocab_size"),
        tied_embeddings=lambda: config.on("tie_word_embeddings"),
        qkv_bias=lambda: config.on("attention_bias"),
        attention_out_bias=lambda: config.on("attention_bias") and not is_qwen2,
        sliding_window=lambda: config.count("sliding_window_size"),
        numerics=lambda: _numerics(config),
    )


def _numerics(config: Settings) -> dict[str, Any]:
    return {
        "rotary_base": config.number("rope_theta", default=10000),
        "norm_epsilon": config.number("rms_norm_eps", default=1e-6),
        "activation": _ACTIVATIONS.get(config.word("hidden_act", default="silu")),
        "no_rotary_period": config.count("no_rope_layer"),
        "rotary_interleaved": config.on("rope_interleaved") or None,
    }


def _balanced_split(model: Settings, pp: int) -> list[int] | None:
    """nanotron's own split, by the weights that each layer and the head multiply by.

    A rank takes layers until their running cost has passed its share of the whole, so it keeps the one that passes it.
    """
    if pp == 1:
        return None
    if not model.has("layers"):
        raise Unknown("the model's layers are not known")
    hidden = model.need("hidden")
    layers = model.need("layers", most=MAX_LAYERS)
    layer_cost = 4 * hidden * hidden + 3 * hidden * model.need("ffn_hidden")
    total_cost = layers * layer_cost + hidden * model.need("vocab")
    sizes = [0] * pp
    rank = 0
    for running_cost in accumulate([layer_cost] * layers):
        sizes[rank] += 1
        if running_cost * pp > total_cost * (rank + 1):
            rank += 1
    return uneven(sizes)
