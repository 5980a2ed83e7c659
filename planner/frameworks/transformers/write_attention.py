"""The `attn_implementation` that runs a plan's attention in transformers 5.27.1, and what it needs installed."""

from collections.abc import Iterator

from simulator.scenario import Scenario
from simulator.spec import Job, Model

_PACKAGES = {
    "flash_attention_2": "flash-attn",
    "flash_attention_3": "flash-attn-3",
    "flash_attention_4": "flash-attn-4",
}
# What makes each tool pack its samples and keep them apart.
_PACKING_SWITCHES = {
    "transformers": "DataCollatorWithFlattening, or TRL's --packing true",
    "trl": "--packing true",
    "llama-factory": "neat_packing: true",
    "axolotl": "sample_packing: true",
    "ms-swift": "--packing true",
}


def skips_other_documents(job: Job) -> bool:
    """Whether the estimate leaves out the scores between the documents of a sequence."""
    return job.attention != "unfused" and (job.document_tokens or job.seq_len) < job.seq_len


def beyond_sdpa(model: Model) -> str | None:
    """What the model's attention has that SDPA cannot compute. transformers refuses to load it with `sdpa`."""
    if model.has_attention_sinks:
        return "attention sinks"
    if model.numerics.attention_softcap:
        return "a softcap on attention's scores"
    return None


def implementation(model: Model, job: Job) -> str:
    """SDPA comes with PyTorch, but only FlashAttention keeps samples apart when there is no padding."""
    if job.attention == "unfused":
        return "eager"
    if job.attention_kernel in ("flash3", "flash4"):
        return job.attention_kernel.replace("flash", "flash_attention_")
    if model.has_attention_sinks:  # FlashAttention-2 has none. FlexAttention masks packed samples by their positions.
        return "flex_attention"
    lacks_padding = job.packing or job.padding == "none" or skips_other_documents(job)
    if job.attention == "flash" and (lacks_padding or beyond_sdpa(model)):
        return "flash_attention_2"
    return "sdpa"


def notes(model: Model, job: Job) -> list[str]:
    name = implementation(model, job)
    if name == "flex_attention":
        return ["SDPA has no attention sinks, so flex_attention runs them; it comes with PyTorch, and needs Triton"]
    if name == "flash_attention_3" and model.has_attention_sinks:
        return ["for attention sinks transformers fetches vLLM's FlashAttention-3, which needs `pip install kernels`"]
    if name in _PACKAGES:
        return [f"{name} needs the package {_PACKAGES[name]}, or `pip install kernels` to fetch it from the Hub"]
    return []


def document_notes(model: Model, job: Job) -> list[str]:
    """No flag of the Trainer's does this: transformers finds the documents in what the collator gives it."""
    if not skips_other_documents(job):
        return []
    assumption = f"the figures assume that attention skips the scores between documents of {job.document_tokens} tokens"
    name = implementation(model, job)
    if name == "sdpa":
        return [f"{assumption}, but sdpa computes them all and masks them, so the real run is slower"]
    return [
        f"{assumption}. That takes {name}, and a collator that packs a micro-batch into one row, with position_ids "
        f"that restart at each document and no attention_mask: {_PACKING_SWITCHES[job.trainer]}"
    ]


def _runs_only_eagerly(model: Model) -> bool:
    """DeepSeek-V4, BLOOM and MPT. Falcon may have ALiBi too, but has neither of the last two's norms."""
    has_alibi = "ALiBi positions" in (model.numerics.unexpressed or ())
    is_bloom_or_mpt = has_alibi and (model.embedding_norm or model.norm_weights == "scale")
    return bool(model.compressed_attention) or is_bloom_or_mpt


def limits(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    if job.attention == "unfused":
        return
    if job.attention == "flash1" and scenario.device.has_bf16:
        yield "job.attention: transformers has no FlashAttention-1"
    part = beyond_sdpa(model)
    has_narrow_values = model.value_head_dim not in (None, model.head_dim)
    if _runs_only_eagerly(model):
        yield "job.attention: transformers has no fused kernel for this model's attention; give --attention unfused"
    elif part and job.attention == "flash1":
        yield f"job.attention: before Ampere no fused kernel has {part}; give --attention unfused"
    elif part and job.attention_kernel == "cudnn":
        yield f"job.attention_kernel: cuDNN's kernel runs under SDPA, which cannot compute {part}"
    elif model.has_attention_sinks and has_narrow_values and job.attention_kernel != "flash4":  # MiMo-V2-Flash
        yield (
            "job.attention_kernel: only FlashAttention-4 has sinks for values that are narrower than the keys; "
            "give --attention-kernel flash4, or --attention unfused"
        )
