"""The kernels that we ask of the Trainer, against the tables of Liger and of transformers, for every known type."""

import pytest

import planner
from planner.frameworks.transformers import write_attention
from planner.inputs.huggingface.config import model_values
from planner.inputs.huggingface.text import families
from planner.scenarios import scenario_of
from searchspaces.rules import liger

pytestmark = pytest.mark.heavy

# These classes have no usable default for their experts.
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2}
CONFIGS = {"deepseek_v2": EXPERTS, "dots1": EXPERTS}
# Liger lacks them, but they are built like a type that it has.
LOOKALIKES = {"ernie4_5", "glm", "glm4_moe_lite", "granitemoe", "granitemoeshared", "internlm2", "kimi_k2"}
LOOKALIKES |= {"ministral3", "mistral4", "seed_oss"}


def scenario(model_type, **settings):
    model = model_values({"model_type": model_type, **CONFIGS.get(model_type, {})})
    return scenario_of(planner.load({"model": model}, framework="transformers", device="h100", gpus=8, **settings))


def test_liger_is_refused_only_for_types_that_it_lacks():
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    assert set(MODEL_TYPE_TO_APPLY_LIGER_FN) == liger._MODEL_TYPES
    refused = {name for name in families() if any(liger.check_liger(scenario(name, fused_kernels=True)))}
    assert refused == families().keys() - MODEL_TYPE_TO_APPLY_LIGER_FN.keys() - LOOKALIKES


def test_each_type_has_the_attention_that_is_written():
    import transformers

    checked = set()
    for name in families().keys() & transformers.CONFIG_MAPPING.keys():
        model_class = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[name], None)
        if model_class is None:
            continue
        own = scenario(name)
        if any(write_attention.limits(own)):
            assert not (model_class._supports_sdpa or model_class._supports_flex_attn), name
            continue
        has_any_flash = model_class._supports_flash_attn and not model_class._compatible_flash_implementations
        supported = {
            "sdpa": model_class._supports_sdpa,
            "flex_attention": model_class._supports_flex_attn,
            "flash_attention_2": has_any_flash,
        }
        assert supported[write_attention.implementation(own.model, own.job)], name
        checked.add(name)
    assert checked >= {"llama", "gemma2", "gpt_oss"}
