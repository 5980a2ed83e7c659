"""The shapes behind torchtitan 0.2.2's model names and flavors, from its `models/*/__init__.py`."""

import re
from typing import Any

_SIZES = ("layers", "hidden", "ffn_hidden", "heads", "kv_heads")
_MOE = ("experts", "top_k", "expert_ffn_hidden", "shared_ffn_hidden", "dense_layers")
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama3": {"vocab": 128256},
    "llama4": {"vocab": 202048},
    "qwen3": {"vocab": 151936, "head_dim": 128, "qk_norm": "head"},
    "deepseek_v3": {"vocab": 102400, "mla": _LATENT | {"q_lora_rank": 1536}},
    "gpt_oss": {
        "vocab": 201088,
        "head_dim": 64,
        "sliding_window": 128,
        "layer_pattern": ["window+moe", "attention+moe"],
    }
    | dict.fromkeys(("qkv_bias", "attention_out_bias", "attention_sinks"), True),
}
_TIED = {"tied_embeddings": True}
_FLAVORS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "llama3 debugmodel": ((6, 256, 768, 16, 16), (), {"vocab": 2048}),
    "llama3 8b": ((32, 4096, 14336, 32, 8), (), {}),
    "llama3 70b": ((80, 8192, 28672, 64, 8), (), {}),
    "llama3 405b": ((126, 16384, 53248, 128, 8), (), {}),
    "llama4 17bx16e": ((48, 5120, 16384, 40, 8), (16, 1, 8192, 8192, 0), {}),
    "llama4 17bx128e": (
        (48, 5120, 16384, 40, 8),
        (128, 1, 8192, 8192, 0),
        {"layer_pattern": ["attention+mlp", "attention+moe"]},
    ),
    "qwen3 0.6b": ((28, 1024, 3072, 16, 8), (), _TIED),
    "qwen3 1.7b": ((28, 2048, 6144, 16, 8), (), _TIED),
    "qwen3 4b": ((36, 2560, 9728, 32, 8), (), _TIED),
    "qwen3 8b": ((36, 4096, 12288, 32, 8), (), {}),
    "qwen3 14b": ((40, 5120, 17408, 40, 8), (), {}),
    "qwen3 32b": ((64, 5120, 25600, 64, 8), (), {}),
    "qwen3 30b-a3b": ((48, 2048, 6144, 32, 4), (128, 8, 768, 0, 0), {}),
    "qwen3 235b-a22b": ((94, 4096, 12288, 64, 4), (128, 8, 1536, 0, 0), {}),
    "deepseek_v3 16b": ((27, 2048, 10944, 16, 16), (64, 6, 1408, 2816, 1), {"mla": _LATENT}),
    "deepseek_v3 236b": ((60, 5120, 12288, 128, 128), (160, 6, 1536, 3072, 1), {}),
    "deepseek_v3 671b": ((61, 7168, 18432, 128, 128), (256, 8, 2048, 2048, 3), {"vocab": 129280}),
    "gpt_oss 20b": ((24, 2880, 2880, 64, 8), (32, 4, 2880, 0, 0), {}),
    "gpt_oss 120b": ((36, 2880, 2880, 64, 8), (128, 4, 2880, 0, 0), {}),
}


def shape(name: str, flavor: str) -> dict[str, Any] | None:
    plain = re.sub(r"_(flex|varlen)(_attn)?$", "", flavor)  # these change only the attention kernel
    if (found := _FLAVORS.get(f"{name} {plain}")) is None:
        return None
    sizes, moe, others = found
    model = {"name": f"{name}-{plain}", **dict(zip(_SIZES, sizes, strict=True)), **_FAMILIES[name], **others}
    return model | ({"moe": dict(zip(_MOE, moe, strict=True), bias=name == "gpt_oss")} if moe else {})
