"""A model's description and the list of presets, for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from planner.report import words
from planner.report.terminal import table
from planner.report.words import printable
from simulator.layers.counts import Counts
from simulator.spec import Device, Encoder, Framework, Model


def description(model: Model, counts: Counts) -> str:
    kinds = Counter(model.layer_kinds())
    parts = {part for kind in kinds for part in kind.split("+")}
    moe = model.moe
    mamba = model.mamba
    linear = model.linear_attention
    total, active, other = counts
    rows = [
        ("Parameters", f"{words.count(total)} ({total:,})" + ", frozen" * model.frozen),
        ("Active", active != total and f"{words.count(active)} for each token"),
        ("Not counted", other and f"{words.count(other)} in vision encoders and projectors"),
        ("Not counted", model.mtp_layers and f"multi-token-prediction layers: {model.mtp_layers}"),
        *(("Sub-model", _encoder(encoder)) for encoder in model.encoders),
        ("Layers", ", ".join(f"{count} x {kind}" for kind, count in kinds.items())),
        ("Width", f"{model.hidden:,}, {model.norm}"),
        ("Attention", parts & {"attention", "window", "cross"} and _attention(model)),
        ("Mamba", mamba and f"{mamba.heads} heads of {mamba.head_dim}, state {mamba.state_dim}"),
        ("Linear", linear and f"{linear.key_heads} key and {linear.value_heads} value heads"),
        ("MLP", "mlp" in parts and f"{model.ffn_hidden:,}, {'gated' if model.gated_mlp else 'plain'}"),
        ("Experts", moe and f"{moe.top_k} of {moe.experts}, each {moe.expert_ffn_hidden:,} wide"),
        ("Shared", moe and moe.shared_ffn_hidden and f"experts {moe.shared_ffn_hidden:,} wide in all"),
        ("Vocabulary", f"{model.vocab:,}, {'tied' if model.tied_embeddings else 'untied'} head"),
    ]
    shown = table([(label, printable(text)) for label, text in rows if text], left=(0, 1))
    return f"{printable(model.name)}\n{shown}"


def _attention(model: Model) -> str:
    window = f", window {model.sliding_window:,}" if model.sliding_window else ""
    if model.mla:
        return f"{model.heads} heads, latent rank {model.mla.kv_lora_rank}{window}"
    return f"{model.heads} heads of {model.head_dim}, {model.kv_heads} KV heads{window}"


def _encoder(encoder: Encoder) -> str:
    shape = f"{encoder.layers} layers of width {encoder.hidden:,}"
    if encoder.kind == "projector":
        shape = f"from width {encoder.input_width:,} to {encoder.hidden:,}"
    tokens = f", {encoder.tokens:,} tokens" if encoder.tokens else ""
    return f"{encoder.name}: {shape}{tokens}" + ", frozen" * encoder.frozen


def listing(
    models: Mapping[str, Counts],
    devices: Sequence[Device],
    measured: Collection[str],
    frameworks: Sequence[Framework],
    spaces: Sequence[str],
    model_types: Sequence[str],
) -> str:
    model_rows = [
        (name, words.count(total + other), words.count(active) if active != total else "")
        for name, (total, active, other) in models.items()
    ]
    device_rows = [
        (d.name, f"{d.memory_gib:.0f}", f"{d.bf16_tflops:,.0f}", "yes" * (d.name in measured), ", ".join(d.aliases))
        for d in devices
    ]
    sections = {
        "Models": table([("", "parameters", "active"), *model_rows]),
        "Devices (--device)": table([("", "GiB", "TFLOP/s", "validated", "also called"), *device_rows], left=(0, 3, 4)),
        "Frameworks (--framework)": table([(each.name, each.version) for each in frameworks], left=(0, 1)),
        "Search spaces": _wrapped(spaces),
        "Hugging Face model types": _wrapped(model_types),
    }
    return "\n\n".join(f"{title}\n{text}" for title, text in sections.items() if text)


def _wrapped(names: Sequence[str]) -> str:
    return textwrap.fill(", ".join(names), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
