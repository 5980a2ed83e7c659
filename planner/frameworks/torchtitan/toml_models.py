"""The model of torchtitan 0.2.2 that has a plan's sizes."""

from dataclasses import replace
from typing import Any

from torchtitan.models.moe import MoEArgs
from torchtitan.protocols.train_spec import get_train_spec

from simulator.spec import Model


def family_and_shape(model: Model) -> tuple[Any, Any]:
    """Its Qwen3 and Llama 3 can take any sizes. A Llama's FFN width is given as a multiple to round up to."""
    sizes = {"dim": model.hidden, "n_layers": model.layers, "n_heads": model.heads, "n_kv_heads": model.kv_heads}
    sizes["vocab_size"] = model.vocab
    if model.qk_norm == "none":
        family = get_train_spec("llama3")
        return family, replace(family.model_args["8B"], multiple_of=model.ffn_hidden, ffn_dim_multiplier=0.01, **sizes)
    family = get_train_spec("qwen3")
    sizes |= {"head_dim": model.head_dim, "hidden_dim": model.ffn_hidden, "enable_weight_tying": model.tied_embeddings}
    shape = replace(family.model_args["8B"], **sizes)
    if moe := model.moe:
        stock: MoEArgs = family.model_args["30B-A3B"].moe_args
        experts = replace(stock, num_experts=moe.experts, top_k=moe.top_k)
        shape = replace(shape, moe_enabled=True, moe_inter_dim=moe.expert_ffn_hidden, moe_args=experts)
    return family, shape
