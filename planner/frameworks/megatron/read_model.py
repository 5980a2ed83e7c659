"""The model that Megatron's arguments build. Defaults are Megatron's; second names are its forks'."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from planner.frameworks.megatron import read_layers
from planner.frameworks.megatron.read_layers import HYBRID, LINEAR_PERIOD, experts, hybrid_letters
from planner.frameworks.megatron.read_numerics import LATENT, has_dropout, numerics, position_kind
from planner.inputs.huggingface.layers import LETTERS, mtp_notes
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings

Values = dict[str, Any]

_LARGEST_USUAL_PADDING = 128 * 16  # of the vocabulary: Megatron's multiple, at TP 16
_SWIGLU_WIDTH_MULTIPLE = 64
_GATED = ("swiglu", "geglu", "quick_geglu", "gated_linear_unit")
_MTP = ("mtp_num_layers", "num_nextn_predict_layers")
_EXPERT_WIDTH = ("moe_ffn_hidden_size", "moe_intermediate_size")
# Settings that change the shape, and that `model_changes` cannot lay over another model.
_OTHER_SHAPE = ("moe_layer_freq", "window_size", "linear_attention_freq")


def has_shape(args: Settings) -> bool:
    return args.has("hidden_size", "num_attention_heads") and not args.on("amends_a_recipe")


def has_experts(args: Settings) -> bool | None:
    """None if the model comes from another input, and is not known yet."""
    if has_shape(args):
        return experts(args) > 0
    return args.on("model_has_experts") if args.has("model_has_experts") else None


def fill_model(reading: Reading, args: Settings) -> None:
    def biased() -> bool:
        return args.on("add_bias_linear", default=True)

    name = args.peek("model_name")
    reading.fill(
        "model",
        name=lambda: name if isinstance(name, str) else None,
        layers=lambda: len(read_layers.real_layers(args)),
        hidden=lambda: args.need("hidden_size"),
        ffn_hidden=lambda: _ffn_hidden(args),
        heads=lambda: args.need("num_attention_heads"),
        kv_heads=lambda: _kv_heads(args),
        head_dim=lambda: None if args.on(*LATENT) else args.count("kv_channels"),
        vocab=lambda: _vocab(args),
        gated_mlp=lambda: args.on(*_GATED) or args.word("glu_activation") != "",
        tied_embeddings=lambda: not args.on("untie_embeddings_and_output_weights"),
        norm=lambda: "rmsnorm" if "rms" in args.word("normalization") else "layernorm",
        dropout=lambda: has_dropout(args),
        qkv_bias=lambda: biased() or args.on("add_qkv_bias"),
        attention_out_bias=lambda: biased() or args.on("add_dense_bias"),
        mlp_bias=biased,
        learned_positions=lambda: _learned_positions(args),
        # With latent attention the flag means the norms on the latents, which such a layer always has.
        qk_norm=lambda: "head" if args.on("qk_layernorm") and not args.on(*LATENT) else "none",
        post_norms=lambda: args.on("post_norm"),
        embedding_norm=lambda: args.on("embed_layernorm"),
        attention_sinks=lambda: args.word("softmax_type") == "learnable",
        attention_gate=lambda: args.on("attention_output_gate") or "qwen3_next_spec" in str(args.peek("spec")),
        sliding_window=lambda: read_layers.window(args),
        moe=lambda: _moe(args),
        mla=lambda: _mla(args),
        mamba=lambda: _mamba(args),
        linear_attention=lambda: _linear_attention(args),
        mtp_layers=lambda: _mtp_layers(args),
        layer_pattern=lambda: read_layers.layer_pattern(args),
    )
    model = reading.values.setdefault("model", {})
    model["numerics"] = numerics(args, has_experts="moe" in model, has_mtp=bool(model.get("mtp_layers")))
    if model.get("mtp_layers") and model.get("layer_pattern") and args.has(*HYBRID):
        reading.notes += mtp_notes(args.spell(next(filter(args.has, HYBRID))), _mtp_parts(args), model["layer_pattern"])


def model_changes(reading: Reading, args: Settings) -> None:
    """Where another input gives the model, the sizes that these arguments state are laid over it."""
    rules: dict[str, Callable[[], int | None]] = {
        "layers": lambda: len(read_layers.real_layers(args)) if args.states("num_layers") else None,
        "hidden": lambda: args.count("hidden_size"),
        "ffn_hidden": lambda: args.count("ffn_hidden_size"),
        "heads": lambda: args.count("num_attention_heads"),
        "kv_heads": lambda: args.count("num_query_groups"),
        "head_dim": lambda: args.count("kv_channels"),
        "mtp_layers": lambda: args.count_or_zero(*_MTP) if args.has(*_MTP) or _MTP[0] in args.values else None,
        "moe.experts": lambda: experts(args) or None,
        "moe.top_k": lambda: args.count("moe_router_topk") if args.states("moe_router_topk") else None,
        "moe.expert_ffn_hidden": lambda: args.count(*_EXPERT_WIDTH),
        "moe.shared_ffn_hidden": lambda: args.count("moe_shared_expert_intermediate_size", least=0),
        "moe.dense_layers": lambda: args.count("first_k_dense_replace", least=0),
        "mla.q_lora_rank": lambda: args.count("q_lora_rank", least=0),
        "mla.kv_lora_rank": lambda: args.count("kv_lora_rank"),
        "mla.qk_nope_head_dim": lambda: args.count("qk_nope_head_dim", "qk_head_dim"),
        "mla.qk_rope_head_dim": lambda: args.count("qk_rope_head_dim", "qk_pos_emb_head_dim", least=0),
        "mla.v_head_dim": lambda: args.count("v_head_dim"),
    }
    for key, rule in rules.items():
        with suppress(Unknown):  # the other input's value is the likeliest
            if (value := rule()) is not None:
                reading.model_changes[key] = value
    if left_out := [args.spell(name) for name in _OTHER_SHAPE if args.uses(name) and str(args.peek(name)) != "1"]:
        reading.doubts += left_out
        reading.notes.append(f"left out, as another input gives the model's layers: {', '.join(left_out)}")


def _ffn_hidden(args: Settings) -> int:
    if width := args.count("ffn_hidden_size"):
        return width
    plain_width = 4 * args.need("hidden_size")
    if not args.on("swiglu"):
        return plain_width
    # Three matrices of two thirds the width hold as much as two.
    return int(plain_width * 2 / 3 / _SWIGLU_WIDTH_MULTIPLE) * _SWIGLU_WIDTH_MULTIPLE


def _kv_heads(args: Settings) -> int | None:
    if args.word("attention_head_type") == "multiquery":  # BigCode's fork
        return 1
    if args.on("group_query_attention") and not args.on(*LATENT):
        return args.count("num_query_groups", default=1)
    return args.count("num_key_value_heads")


def _vocab(args: Settings) -> int:
    padded = args.count("padded_vocab_size", "pad_vocab_size_to")
    plain = args.count("vocab_size")
    if padded and plain and 0 <= padded - plain < _LARGEST_USUAL_PADDING:
        return plain  # the simulator pads it for the TP degree in use
    if size := padded or plain:
        return size
    raise Unknown("the file leaves the vocabulary size to the tokenizer")


def _learned_positions(args: Settings) -> int:
    if position_kind(args) != "learned":
        return 0
    return args.need("max_position_embeddings", "seq_length")


def _mtp_layers(args: Settings) -> int:
    in_pattern = str(args.raw(*HYBRID)).count("/")
    return in_pattern or args.count_or_zero(*_MTP)


def _mtp_parts(args: Settings) -> list[str]:
    """What follows a hybrid pattern's last slash. Megatron wants the same after each."""
    _, slash, letters = str(args.raw(*HYBRID)).rpartition("/")
    parts = LETTERS | {"G": "linear", "+": "attention"}
    return [parts.get(letter, letter) for letter in letters] if slash else []


def _moe(args: Settings) -> Values | None:
    if not experts(args):
        return None
    width = args.count(*_EXPERT_WIDTH) or _ffn_hidden(args)
    shared_width = args.count_or_zero("moe_shared_expert_intermediate_size")
    routed = read_layers.routed_layers(args)
    dense_layers_lead = routed == sorted(routed) and not args.has(*HYBRID)
    return {
        "experts": experts(args),
        "top_k": args.count("topk", "moe_router_topk", default=2),
        "expert_ffn_hidden": width,
        "shared_ffn_hidden": shared_width or width * args.count_or_zero("n_shared_experts"),
        "dense_layers": routed.count(False) if dense_layers_lead else 0,
        "shared_gate": args.on("moe_shared_expert_gate", "shared_expert_gate"),
        "bias": args.on("add_bias_linear", default=True),
        "balancing": "bias" if args.on("moe_router_enable_expert_bias") else "aux_loss",
        **_expert_groups(args),
    }


def _expert_groups(args: Settings) -> Values:
    """Node-limited routing. Older releases limit a token to some of the EP ranks, which are then the groups."""
    top_groups = args.count_or_zero("moe_router_group_topk", "topk_group", "moe_router_topk_limited_devices")
    if not top_groups:
        return {}
    groups = args.count_or_zero("moe_router_num_groups", "n_group", "expert_model_parallel_size")
    return {"groups": groups, "top_groups": top_groups} if groups > top_groups else {}


def _mla(args: Settings) -> Values | None:
    if not args.on(*LATENT) and "+" not in hybrid_letters(args):
        return None
    return {
        "q_lora_rank": args.count_or_zero("q_lora_rank"),
        "kv_lora_rank": args.count("kv_lora_rank", default=32),
        "qk_nope_head_dim": args.count("qk_nope_head_dim", "qk_head_dim", default=128),
        "qk_rope_head_dim": args.count("qk_rope_head_dim", "qk_pos_emb_head_dim", default=64, least=0),
        "v_head_dim": args.count("v_head_dim", default=128),
        "index_heads": args.count_or_zero("dsa_indexer_n_heads"),
        "index_head_dim": args.count("dsa_indexer_head_dim", default=128),
    }


def _mamba(args: Settings) -> Values | None:
    if "M" not in hybrid_letters(args):
        return None
    head_dim = args.count("mamba_head_dim", default=64)
    inner_width = 2 * args.need("hidden_size")
    return {
        "heads": args.count("mamba_num_heads") or inner_width // head_dim,
        "head_dim": head_dim,
        "state_dim": args.count("mamba_state_dim", default=128),
        "groups": args.count("mamba_num_groups", default=8),
    }


def _linear_attention(args: Settings) -> Values | None:
    if not args.uses(*LINEAR_PERIOD) and "G" not in hybrid_letters(args):
        return None
    return {
        "key_heads": args.count("linear_num_key_heads", default=16),
        "value_heads": args.count("linear_num_value_heads", default=32),
        "key_head_dim": args.count("linear_key_head_dim", default=128),
        "value_head_dim": args.count("linear_value_head_dim", default=128),
        "conv_kernel": args.count("linear_conv_kernel_dim", default=4),
    }
