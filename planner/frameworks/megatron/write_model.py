"""A model's shape as Megatron's flags."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from planner.frameworks.writing.target import Run
from planner.frameworks.writing.text import Flags
from searchspaces.rules.megatron import is_hybrid
from searchspaces.rules.rules import parts_of
from simulator.arithmetic import round_up
from simulator.layers.stack import mtp_kind
from simulator.spec import Model

KEYS = frozenset(
    {
        *("name", "layers", "hidden", "ffn_hidden", "heads", "kv_heads", "head_dim", "vocab"),
        *("gated_mlp", "tied_embeddings", "norm", "dropout", "learned_positions"),
        *("qkv_bias", "attention_out_bias", "mlp_bias", "qk_norm", "attention_sinks", "attention_gate"),
        *("sliding_window", "moe", "mla", "mamba", "linear_attention", "mtp_layers", "layer_pattern", "numerics"),
    }
)
REASONS = {
    "model.post_norms": "no flag adds norms after attention and the MLP; try --to megatron-bridge",
    "model.parallel_block": "its layers run attention and the MLP one after the other",
    "model.encoders": "its flags describe only a language model, and sub-models are built in Python",
    "model.measured_layers": "a layer known only by its costs has no flags",
    "model.frozen": "it has no flag that trains only a part of the model",
}
SYMBOLS = {"mamba": "M", "linear": "G", "attention": "*", "window": "*", "mlp": "-", "moe": "E"}
MAMBA_CONV_KERNEL = 4
MAMBA_CHUNK = 128


def _biases(model: Model) -> dict[str, bool]:
    """The keys that Megatron's one switch for biases covers, for the parts that this model has."""
    parts = parts_of(model)
    biases = {"attention_out_bias": model.attention_out_bias} if parts & {"attention", "window"} else {}
    if "mlp" in parts:
        biases["mlp_bias"] = model.mlp_bias
    if model.moe and "moe" in parts:
        biases["moe.bias"] = model.moe.bias
    return biases


def pattern_limits(model: Model) -> Iterator[str]:
    for part in sorted(parts_of(model) - SYMBOLS.keys()):
        yield f"model.layer_pattern: it has no {part!r} layer"
    if is_hybrid(model) and len({kind.count("+") for kind in model.layer_pattern}) > 1:
        yield "model.layer_pattern: each part of a hybrid is a layer to it, so list the parts one by one"


def limits(model: Model) -> Iterator[str]:
    yield from pattern_limits(model)
    biases = _biases(model)
    if any(biases.values()):
        if not model.mla:
            biases["qkv_bias"] = model.qkv_bias
        if not all(biases.values()):
            yield f"one switch sets {', '.join(f'model.{key}' for key in biases)}, so they must agree"
        if model.moe and model.moe.shared_ffn_hidden:
            yield "model.moe.shared_ffn_hidden: shared experts exclude biases"
    if model.moe and model.moe.branch_norms:
        yield "model.moe.branch_norms: no flag gives the router and the experts norms of their own"
    if model.qk_norm == "full":
        yield "model.qk_norm: its flag norms each head, not the full width"
    if model.mla:
        others = {"qkv_bias": model.qkv_bias, "attention_gate": model.attention_gate}
        others |= {"qk_norm": model.qk_norm == "head", "learned_positions": model.learned_positions > 0}
        yield from (f"model.{key}: its latent attention has none" for key, used in others.items() if used)
        if model.mla.index_heads:
            yield "model.mla.index_heads: its sparse attention needs a top-k, which a plan does not hold"
    if model.mtp_layers and model.learned_positions:
        yield "model.mtp_layers: MTP needs rotary positions"
    if model.mamba and model.mamba.conv_kernel != MAMBA_CONV_KERNEL:
        yield f"model.mamba.conv_kernel: its Mamba layer always has {MAMBA_CONV_KERNEL}"


def notes(model: Model) -> Iterator[str]:
    if model.mamba:
        yield "Mamba layers need the packages mamba-ssm and causal-conv1d"
    if model.linear_attention:
        yield "linear attention needs the package flash-linear-attention"
    if model.mamba and model.mamba.chunk != MAMBA_CHUNK:
        yield f"Megatron scans Mamba layers in chunks of {MAMBA_CHUNK}, and the figures assume {model.mamba.chunk}"


def shape_flags(run: Run) -> Flags:
    model, parts = run.model, parts_of(run.model)
    grouped = model.kv_heads != model.heads and not model.mla
    biased = any(_biases(model).values())
    vocab_multiple = run.scenario.framework.vocab_multiple * run.strategy.tp
    return {
        "--num-layers": model.layers * symbols_per_layer(model),
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": model.ffn_hidden,
        "--num-attention-heads": model.heads,
        "--group-query-attention": grouped,
        "--num-query-groups": grouped and model.kv_heads,
        "--kv-channels": model.head_dim,
        "--vocab-size": model.vocab,
        "--make-vocab-size-divisible-by": run.scenario.framework.vocab_multiple,
        # A tokenizer's size replaces --vocab-size, and a model often has more rows than its tokenizer has tokens.
        "--padded-vocab-size": round_up(model.vocab, vocab_multiple),
        "--max-position-embeddings": model.learned_positions or run.job.seq_len,
        "--normalization": "RMSNorm" if model.norm == "rmsnorm" else "LayerNorm",
        "--untie-embeddings-and-output-weights": not model.tied_embeddings,
        "--disable-bias-linear": not biased,
        "--add-qkv-bias": model.qkv_bias and not biased,
        "--qk-layernorm": model.qk_norm == "head" or model.mla is not None,  # for MLA, the norms of the latents
        "--softmax-type": model.attention_sinks and "learnable",
        "--attention-output-gate": model.attention_gate,
        "--window-size": "window" in parts and f"{model.sliding_window - 1},0",  # keys before the query's own
        "--window-attn-skip-freq": {"window", "attention"} <= parts and _mask(model, "window"),
        "--mtp-num-layers": model.mtp_layers or None,
        **_latent_flags(model),
        **_expert_flags(model),
        **_recurrent_flags(model),
    }


def _latent_flags(model: Model) -> Flags:
    if not (mla := model.mla):
        return {}
    return {
        "--multi-latent-attention": True,
        "--q-lora-rank": mla.q_lora_rank or None,
        "--kv-lora-rank": mla.kv_lora_rank,
        "--qk-head-dim": mla.qk_nope_head_dim,
        "--qk-pos-emb-head-dim": mla.qk_rope_head_dim,
        "--v-head-dim": mla.v_head_dim,
    }


def _expert_flags(model: Model) -> Flags:
    if not (moe := model.moe):
        return {}
    has_dense_layers = "mlp" in parts_of(model) and not is_hybrid(model)
    return {
        "--num-experts": moe.experts,
        "--moe-router-topk": moe.top_k,
        "--moe-ffn-hidden-size": moe.expert_ffn_hidden,
        "--moe-shared-expert-intermediate-size": moe.shared_ffn_hidden or None,
        "--moe-latent-size": moe.latent_hidden,
        "--moe-shared-expert-gate": moe.shared_gate,
        "--moe-layer-freq": has_dense_layers and _mask(model, "moe"),
    }


def _recurrent_flags(model: Model) -> Flags:
    flags: Flags = {}
    if is_hybrid(model):
        flags["--spec"] = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
    if mamba := model.mamba:
        flags["--mamba-num-heads"] = mamba.heads
        flags["--mamba-head-dim"] = mamba.head_dim
        flags["--mamba-state-dim"] = mamba.state_dim
        flags["--mamba-num-groups"] = mamba.groups
    if linear := model.linear_attention:
        if "linear" in parts_of(model) and not is_hybrid(model):
            flags["--experimental-attention-variant"] = "gated_delta_net"
            flags["--linear-attention-freq"] = _mask(model, "linear")
        flags["--linear-num-key-heads"] = linear.key_heads
        flags["--linear-key-head-dim"] = linear.key_head_dim
        flags["--linear-num-value-heads"] = linear.value_heads
        flags["--linear-value-head-dim"] = linear.value_head_dim
        flags["--linear-conv-kernel-dim"] = linear.conv_kernel
    return flags


def _mask(model: Model, part: str) -> str:
    """Which layers have a part, as the list expression that Megatron evaluates."""
    kinds = model.layer_kinds()
    if is_hybrid(model):
        kinds = [own for kind in kinds for own in kind.split("+")]
    bits = [int(part in kind.split("+")) for kind in kinds]
    by_runs = "+".join(f"[{bit}]*{len(list(same))}" for bit, same in groupby(bits))
    period = next(n for n in range(1, len(bits) + 1) if bits[:n] * (len(bits) // n) == bits)
    by_period = f"[{','.join(map(str, bits[:period]))}]*{len(bits) // period}"
    return f"({min(by_runs, by_period, key=len)})"


def symbols_per_layer(model: Model) -> int:
    """How many of Megatron's layers one of ours is."""
    return model.layer_pattern[0].count("+") + 1 if is_hybrid(model) else 1


def hybrid_pattern(model: Model, layers_per_stage: Sequence[int]) -> str:
    """A letter for each part, a bar between stages, and a slash before each MTP layer."""
    symbols = SYMBOLS | ({"attention": "+", "window": "+"} if model.mla else {})
    kinds = model.layer_kinds()
    *layers, mtp = ("".join(symbols[part] for part in kind.split("+")) for kind in (*kinds, mtp_kind(kinds)))
    ends = zip(layers_per_stage, accumulate(layers_per_stage), strict=True)
    return "|".join("".join(layers[end - size : end]) for size, end in ends) + f"/{mtp}" * model.mtp_layers
