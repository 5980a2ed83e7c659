"""The model that Megatron's arguments build. Defaults are Megatron's; second names are MindSpeed's and its forks'."""

import ast
from typing import Any

from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

HYBRID = ("hybrid_layer_pattern", "hybrid_override_pattern")
_HYBRID_PARTS = {"M": "mamba", "G": "linear", "*": "attention", "+": "attention", "-": "mlp", "E": "moe"}
_USUAL_PADDING = 128 * 8
_GATED = ("swiglu", "geglu", "quick_geglu", "gated_linear_unit")
_LATENT = ("multi_latent_attention", "multi_head_latent_attention")


def has_shape(args: Settings) -> bool:
    return args.has("hidden_size", "num_attention_heads")


def fill_model(reading: Reading, args: Settings) -> None:
    def biased() -> bool:
        return args.on("add_bias_linear", default=True)

    reading.fill(
        "model",
        name=lambda: args.values["model_name"] if isinstance(args.values.get("model_name"), str) else None,
        layers=lambda: len(real_layers(args)),
        hidden=lambda: args.need("hidden_size"),
        ffn_hidden=lambda: _ffn_hidden(args),
        heads=lambda: args.need("num_attention_heads"),
        kv_heads=lambda: _kv_heads(args),
        head_dim=lambda: None if args.on(*_LATENT) else args.count("kv_channels"),
        vocab=lambda: _vocab(args),
        gated_mlp=lambda: args.on(*_GATED),
        tied_embeddings=lambda: not args.on("untie_embeddings_and_output_weights"),
        norm=lambda: "rmsnorm" if "rms" in args.word("normalization") else "layernorm",
        dropout=lambda: any(args.number(name, default=0.1) for name in ("hidden_dropout", "attention_dropout")),
        qkv_bias=lambda: biased() or args.on("add_qkv_bias"),
        attention_out_bias=lambda: biased() or args.on("add_dense_bias"),
        mlp_bias=biased,
        learned_positions=lambda: _learned_positions(args),
        # With latent attention the flag means the norms on the latents, which such a layer always has.
        qk_norm=lambda: "head" if args.on("qk_layernorm") and not args.on(*_LATENT) else "none",
        post_norms=lambda: args.on("post_norm"),
        attention_sinks=lambda: args.word("softmax_type") == "learnable",
        attention_gate=lambda: args.on("attention_output_gate"),
        sliding_window=lambda: _window(args),
        moe=lambda: _moe(args),
        mla=lambda: _mla(args),
        mamba=lambda: _mamba(args),
        linear_attention=lambda: _linear_attention(args),
        mtp_layers=lambda: _mtp_layers(args),
        layer_pattern=lambda: _layer_pattern(args),
    )


def hybrid_stages(args: Settings) -> list[str]:
    """A hybrid model's letters, stage by stage. What follows a slash is MTP."""
    return str(args.raw(*HYBRID)).partition("/")[0].split("|") if args.has(*HYBRID) else []


def padded_layers(args: Settings) -> int:
    return len("".join(hybrid_stages(args))) or args.need("num_layers", "encoder_num_layers", most=MAX_LAYERS)


def real_layers(args: Settings) -> list[int]:
    """The indices of the layers that exist. MindSpeed pads the count with empty ones."""
    count, empty = padded_layers(args), set(args.counts("noop_layers"))
    if empty and max(empty) >= count:
        raise InputError(f"{args.spell('noop_layers')} names layer {max(empty)}, but the last is {count - 1}")
    return [index for index in range(count) if index not in empty]


def experts(args: Settings) -> int:
    counts = set(args.counts("num_experts", "num_moe_experts", most=2**20))
    if len(counts) > 1:
        raise Unknown(f"{args.spell('num_experts')} differs between layers, which is not modelled")
    count = max(counts, default=0)
    return 0 if count == 1 and not args.has("moe_router_topk") else count  # Megatron-DeepSpeed's dense model


def _ffn_hidden(args: Settings) -> int:
    if width := args.count("ffn_hidden_size"):
        return width
    hidden = args.need("hidden_size")
    return int(4 * hidden * 2 / 3 / 64) * 64 if args.on("swiglu") else 4 * hidden


def _kv_heads(args: Settings) -> int | None:
    if args.on("group_query_attention") and not args.on(*_LATENT):
        return args.count("num_query_groups", default=1)
    return args.count("num_key_value_heads")


def _vocab(args: Settings) -> int:
    padded, plain = args.count("padded_vocab_size"), args.count("vocab_size")
    if padded and plain and 0 <= padded - plain < _USUAL_PADDING:
        return plain  # the simulator pads it for the TP degree in use
    if size := padded or plain:
        return size
    raise Unknown("the file leaves the vocabulary size to the tokenizer")


def _learned_positions(args: Settings) -> int:
    learned = args.word("position_embedding_type", default="learned_absolute") in ("learned_absolute", "absolute")
    if not learned or args.on("use_rotary_position_embeddings") or not args.on("add_position_embedding", default=True):
        return 0
    return args.need("max_position_embeddings", "seq_length")


def _window(args: Settings) -> int:
    if (sides := args.counts("window_size", least=-1, most=2**26)) and sides[0] >= 0:
        return sides[0] + 1  # the tokens to the left, and the token itself
    return args.count("sliding_window", default=0, least=0)


def _mtp_layers(args: Settings) -> int:
    in_pattern = str(args.raw(*HYBRID)).count("/")
    return in_pattern or args.count("mtp_num_layers", "num_nextn_predict_layers", default=0, least=0)


def _moe(args: Settings) -> dict[str, Any] | None:
    if not experts(args):
        return None
    width = args.count("moe_ffn_hidden_size", "moe_intermediate_size") or _ffn_hidden(args)
    shared = args.count("moe_shared_expert_intermediate_size", least=0)
    routed = _routed(args)
    return {
        "experts": experts(args),
        "top_k": args.count("moe_router_topk", "topk", default=1 if args.on("deepspeed") else 2),
        "expert_ffn_hidden": width,
        "shared_ffn_hidden": shared or width * args.count("n_shared_experts", default=0, least=0),
        "dense_layers": routed.count(False) if routed == sorted(routed) and not args.has(*HYBRID) else 0,
        "shared_gate": args.on("moe_shared_expert_gate", "shared_expert_gate"),
        "bias": args.on("add_bias_linear", default=True),
    }


def _mla(args: Settings) -> dict[str, int] | None:
    if not args.on(*_LATENT) and "+" not in "".join(hybrid_stages(args)):
        return None
    return {
        "q_lora_rank": args.count("q_lora_rank", default=0, least=0),
        "kv_lora_rank": args.count("kv_lora_rank", default=32),
        "qk_nope_head_dim": args.count("qk_nope_head_dim", "qk_head_dim", default=128),
        "qk_rope_head_dim": args.count("qk_rope_head_dim", "qk_pos_emb_head_dim", default=64, least=0),
        "v_head_dim": args.count("v_head_dim", default=128),
        "index_heads": args.count("dsa_indexer_n_heads", default=0, least=0),
        "index_head_dim": args.count("dsa_indexer_head_dim", default=128),
    }


def _mamba(args: Settings) -> dict[str, int] | None:
    if "M" not in "".join(hybrid_stages(args)):
        return None
    head_dim = args.count("mamba_head_dim", default=64)
    return {
        "heads": args.count("mamba_num_heads") or 2 * args.need("hidden_size") // head_dim,
        "head_dim": head_dim,
        "state_dim": args.count("mamba_state_dim", default=128),
        "groups": args.count("mamba_num_groups", default=8),
    }


def _linear_attention(args: Settings) -> dict[str, int] | None:
    if not args.has("linear_attention_freq") and "G" not in "".join(hybrid_stages(args)):
        return None
    return {
        "key_heads": args.count("linear_num_key_heads", default=16),
        "value_heads": args.count("linear_num_value_heads", default=32),
        "key_head_dim": args.count("linear_key_head_dim", default=128),
        "value_head_dim": args.count("linear_value_head_dim", default=128),
        "conv_kernel": args.count("linear_conv_kernel_dim", default=4),
    }


def _routed(args: Settings) -> list[bool]:
    """Which layers have experts."""
    if not experts(args):
        return [False] * len(real_layers(args))
    if args.on("deepspeed"):
        every = args.count("expert_interval", default=2)
        return [(index + 1) % every == 0 for index in real_layers(args)]
    dense, freq = args.count("first_k_dense_replace", default=0, least=0), _frequency(args, "moe_layer_freq") or 1
    return [
        index >= dense and bool(freq[index] if isinstance(freq, list) else index % freq == 0)
        for index in real_layers(args)
    ]


def _all_but_every(args: Settings, name: str, otherwise: bool) -> list[bool]:
    freq = _frequency(args, name)
    if not freq:
        return [otherwise] * len(real_layers(args))
    return [bool(freq[index] if isinstance(freq, list) else (index + 1) % freq) for index in real_layers(args)]


def _layer_pattern(args: Settings) -> list[str] | None:
    if letters := "".join(hybrid_stages(args)):
        if strange := sorted(set(letters) - set(_HYBRID_PARTS)):
            raise Unknown(f"the hybrid layer {strange[0]!r} is not modelled")
        return [_HYBRID_PARTS[letter] for letter in letters]
    skips = "window_attn_skip_freq" if args.has("window_attn_skip_freq") else "interleave_sliding_window"
    if not args.has(skips, "linear_attention_freq", "moe_layer_freq", "deepspeed"):
        return None
    windowed = [inside and _window(args) > 0 for inside in _all_but_every(args, skips, True)]
    linear, routed = _all_but_every(args, "linear_attention_freq", False), _routed(args)
    if not any(linear) and all(windowed) == (_window(args) > 0) and routed == sorted(routed):
        return None
    kinds = [
        f"{'linear' if recurs else 'window' if inside else 'attention'}+{'moe' if routes else 'mlp'}"
        for recurs, inside, routes in zip(linear, windowed, routed, strict=True)
    ]
    return next(kinds[:period] for period in range(1, len(kinds) + 1) if kinds[period:] == kinds[:-period])


def _frequency(args: Settings, name: str) -> int | list[int] | None:
    """A period, or a list with an entry for each layer, which may be written as `([0]*3+[1]*58)`."""
    if (given := args.raw(name)) is None:
        return None
    try:
        value = _evaluate(ast.parse(str(given).strip().strip("'\""), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"{args.spell(name)}: expected a number or a list such as [0]*3+[1]*58") from None
    if isinstance(value, list) and len(value) not in (padded_layers(args), len(real_layers(args))):
        raise InputError(f"{args.spell(name)} has {len(value)} entries for {padded_layers(args)} layers")
    if isinstance(value, list) and len(value) < padded_layers(args):
        for index in sorted(set(args.counts("noop_layers"))):
            value.insert(index, 0)
    return value


def _evaluate(node: ast.expr) -> int | list[int]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            match _evaluate(left), operator, _evaluate(right):
                case list(head), ast.Add(), list(tail) if len(head) + len(tail) <= MAX_LAYERS:
                    return head + tail
                case (list(run), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(run)):
                    if max(len(run), 1) * abs(times) <= MAX_LAYERS:
                        return run * times
        case ast.List(entries):
            return [int(bool(ast.literal_eval(entry))) for entry in entries if isinstance(entry, ast.Constant)]
        case ast.Constant(int(number)) | ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return number  # MindSpeed writes -1 for every layer
    raise ValueError
