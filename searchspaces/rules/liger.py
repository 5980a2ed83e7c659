"""The models for which Liger 0.8.7 has kernels. For any other it logs a line, and the Trainer goes on without them.

Liger goes by the `model_type` of a config, which a plan keeps only for a traced model. Otherwise a model is ruled out
by a part that none of Liger's types has. A type that is built like one of them, as InternLM is like Llama, passes.
"""

from collections.abc import Iterator

from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario
from simulator.spec import Model

# The keys of MODEL_TYPE_TO_APPLY_LIGER_FN, in its transformers/monkey_patch.py.
_MODEL_TYPES = frozenset(
    {
        *("deepseek_v2", "deepseek_v3", "deepseek_v4", "exaone4", "falcon_h1", "gemma", "gemma2", "gemma3"),
        *("gemma3_text", "gemma4", "gemma4_text", "glm4", "glm4v", "glm4v_moe", "gpt_oss", "granite"),
        *("hunyuan_v1_dense", "hunyuan_v1_moe", "internvl", "llama", "llama4", "llama4_text", "llava", "ministral"),
        *("mistral", "mixtral", "mllama", "mllama_text_model", "muse_glimmer", "nemotron", "olmo2", "olmo3"),
        *("paligemma", "phi3", "pixtral", "qwen2", "qwen2_5_vl", "qwen2_5_vl_text", "qwen2_vl", "qwen2_vl_text"),
        *("qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
        *("qwen3_vl", "qwen3_vl_moe", "qwen3_vl_moe_text", "qwen3_vl_text", "smollm3", "smolvlm"),
    }
)


def _is_like_nemotron(model: Model) -> bool:
    """Of Liger's types, only this one has a LayerNorm or an MLP without a gate."""
    return model.norm == "layernorm" and not model.gated_mlp and model.numerics.activation in (None, "squared_relu")


def _foreign_expert_parts(model: Model) -> Iterator[str]:
    moe = model.moe
    if moe is None:
        return
    is_like_deepseek = model.mla or model.compressed_attention
    if moe.balancing == "bias" and not (is_like_deepseek or model.encoders):  # it has GLM-4.5V, but not GLM-4.5
        yield "a router that a bias balances, beside grouped-query attention"
    if moe.shared_gate and not model.linear_attention:  # it has Qwen3-Next, but not Qwen2-MoE
        yield "gated shared experts, and no linear attention"
    if model.qk_norm == "full":  # it has OLMo 2, but not OLMoE
        yield "experts, and one QK norm over all heads"


def _foreign_parts(model: Model) -> Iterator[str]:
    """What this model has, and none of Liger's."""
    if model.traced:
        if model.traced.model_type not in _MODEL_TYPES:
            yield f"the type {model.traced.model_type}"
        return
    if "mamba" in parts_of(model):
        yield "Mamba layers"
    if "cross" in parts_of(model):
        yield "cross-attention"
    if model.learned_positions:
        yield "learned positions"
    if model.mla and model.mla.index_heads:
        yield "an indexer in its latent attention"
    if model.norm == "layernorm" and not _is_like_nemotron(model):
        yield "LayerNorm"
    if not model.gated_mlp and not _is_like_nemotron(model):
        yield "an MLP without a gate"
    yield from _foreign_expert_parts(model)


def check_liger(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if job.trainer == "axolotl" and scenario.model.traced:  # it patches several more types itself
        return
    has_own_loss = job.trainer in ("trl", "axolotl")  # which they fuse for any model
    flags = []
    if job.fused_kernels:
        flags.append("--no-fused-kernels")
    if job.fused_cross_entropy and not has_own_loss:
        flags.append("--no-fused-cross-entropy")
    if flags and (part := next(_foreign_parts(scenario.model), None)):
        yield f"Liger has no kernels for a model with {part}, and would leave it as it is; give {' '.join(flags)}"
