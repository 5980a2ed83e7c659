"""The shapes behind torchtitan's model names and flavors, from its `models/*/__init__.py`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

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
# The numerics are those of 0.2.2, whose configs cannot change them.
_YARN = {"kind": "yarn", "factor": 40, "original_positions": 4096, "mscale_all_dim": 1}
_LLAMA_SCALING = {"kind": "llama3", "factor": 8, "original_positions": 8192}
_SILU = {"activation": "silu", "norm_epsilon": 1e-5}
_NUMERICS: dict[str, dict[str, Any]] = {
    "llama3": _SILU | {"rotary_base": 500000, "rotary_scaling": _LLAMA_SCALING},
    "llama4": {"unexpressed": ["routing weights on the experts' inputs"]},
    "qwen3": _SILU
    | {"rotary_base": 1000000, "norm_epsilon": 1e-6, "router_score": "softmax", "router_normalized": True},
    "qwen3 235B-A22B": {"rotary_base": 5000000},
    "deepseek_v3": _SILU
    | {"rotary_base": 10000, "rotary_scaling": _YARN, "router_score": "softmax", "router_normalized": False},
    "deepseek_v3 16B": {"rotary_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v3 236B": {"router_scale": 16},
    "deepseek_v3 671B": {"router_score": "sigmoid", "router_normalized": True, "router_scale": 2.5},
    "gpt_oss": {
        "activation": "quick_gelu",
        "activation_limit": 7,
        "gate_offset": 1,
        "norm_epsilon": 1e-5,
        "rotary_base": 150000,
        "rotary_scaling": {"kind": "yarn", "factor": 32, "original_positions": 4096, "truncate": False},
        "router_score": "softmax",
        "router_normalized": True,
    },
}


class Flavor(NamedTuple):
    family: str
    name: str
    assets: str  # the folder that torchtitan's download script makes for the tokenizer; empty if it is never exported
    sizes: tuple[int, ...]
    moe: tuple[int, ...] = ()
    others: Mapping[str, Any] = {}

    @property
    def has_toml(self) -> bool:
        """The small Llamas came after 0.2.2, the last release with TOML configs."""
        return self[:2] not in (("llama3", "1B"), ("llama3", "3B"))

    def model(self) -> dict[str, Any]:
        model = dict(zip(_SIZES, self.sizes, strict=True)) | _FAMILIES[self.family] | dict(self.others)
        if self.moe:
            model["moe"] = dict(zip(_MOE, self.moe, strict=True), bias=self.family == "gpt_oss")
        numerics = _NUMERICS[self.family] | _NUMERICS.get(f"{self.family} {self.name}", {})
        model["numerics"] = {key: value for key, value in numerics.items() if self.moe or "router" not in key}
        return {"name": f"{self.family}-{self.name.lower()}", **model}


FLAVORS = (
    Flavor("llama3", "debugmodel", "", (6, 256, 768, 16, 16), others={"vocab": 2048}),
    Flavor("llama3", "1B", "Llama-3.2-1B", (16, 2048, 8192, 32, 8), others=_TIED),
    Flavor("llama3", "3B", "Llama-3.2-3B", (28, 3072, 8192, 24, 8), others=_TIED),
    Flavor("llama3", "8B", "Llama-3.1-8B", (32, 4096, 14336, 32, 8)),
    Flavor("llama3", "70B", "Llama-3.1-70B", (80, 8192, 28672, 64, 8)),
    Flavor("llama3", "405B", "Llama-3.1-405B", (126, 16384, 53248, 128, 8)),
    Flavor("llama4", "17bx16e", "", (48, 5120, 16384, 40, 8), (16, 1, 8192, 8192, 0)),
    Flavor(
        "llama4",
        "17bx128e",
        "",
        (48, 5120, 16384, 40, 8),
        (128, 1, 8192, 8192, 0),
        {"layer_pattern": ["attention+mlp", "attention+moe"]},
    ),
    Flavor("qwen3", "0.6B", "Qwen3-0.6B", (28, 1024, 3072, 16, 8), others=_TIED),
    Flavor("qwen3", "1.7B", "Qwen3-1.7B", (28, 2048, 6144, 16, 8), others=_TIED),
    Flavor("qwen3", "4B", "Qwen3-4B", (36, 2560, 9728, 32, 8), others=_TIED),
    Flavor("qwen3", "8B", "Qwen3-8B", (36, 4096, 12288, 32, 8)),
    Flavor("qwen3", "14B", "Qwen3-14B", (40, 5120, 17408, 40, 8)),
    Flavor("qwen3", "32B", "Qwen3-32B", (64, 5120, 25600, 64, 8)),
    Flavor("qwen3", "30B-A3B", "Qwen3-30B-A3B", (48, 2048, 6144, 32, 4), (128, 8, 768, 0, 0)),
    Flavor("qwen3", "235B-A22B", "Qwen3-235B-A22B", (94, 4096, 12288, 64, 4), (128, 8, 1536, 0, 0)),
    Flavor(
        "deepseek_v3",
        "16B",
        "deepseek-moe-16b-base",
        (27, 2048, 10944, 16, 16),
        (64, 6, 1408, 2816, 1),
        {"mla": _LATENT},
    ),
    Flavor("deepseek_v3", "236B", "DeepSeek-V2", (60, 5120, 12288, 128, 128), (160, 6, 1536, 3072, 1)),
    Flavor(
        "deepseek_v3",
        "671B",
        "DeepSeek-V3.1-Base",
        (61, 7168, 18432, 128, 128),
        (256, 8, 2048, 2048, 3),
        {"vocab": 129280},
    ),
    Flavor("gpt_oss", "20b", "gpt-oss-20b", (24, 2880, 2880, 64, 8), (32, 4, 2880, 0, 0)),
    Flavor("gpt_oss", "120b", "gpt-oss-120b", (36, 2880, 2880, 64, 8), (128, 4, 2880, 0, 0)),
)


def shape(name: str, flavor: str) -> dict[str, Any] | None:
    plain = re.sub(r"_(flex|varlen)(_attn)?$", "", flavor)  # these change only the attention kernel
    known = {(own.family, own.name.lower()): own for own in FLAVORS if own.has_toml}
    return known[name, plain].model() if (name, plain) in known else None
