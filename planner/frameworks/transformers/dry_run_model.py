"""Builds the Hugging Face model that has a plan's shape, with its adapters, checkpointing and kernels."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from planner.frameworks.tracing import kernels
from planner.frameworks.tracing.fake_device import require_same_parameters, wrap
from planner.frameworks.tracing.tracer import Tracer
from planner.frameworks.transformers.names import ALL_LINEAR, lora_modules
from planner.frameworks.writing.target import Run
from simulator.spec import Job, Model

FUSED_ATTENTION = "fused"  # a name with no mask builder, since on fake tensors sdpa's builds a dense mask


def _dense_family(model: Model) -> str:
    if model.post_norms:
        return "gemma3_text" if model.qk_norm == "head" else "gemma2"
    if model.qk_norm != "none":
        return "qwen3" if model.qk_norm == "head" else "olmo2"
    return "qwen2" if model.qkv_bias and not model.attention_out_bias else "llama"


def _expert_settings(model: Model) -> dict[str, Any]:
    moe = model.moe
    assert moe is not None
    settings: dict[str, Any] = {"num_experts_per_tok": moe.top_k}
    if model.attention_sinks or (model.qk_norm == "none" and not moe.shared_ffn_hidden and not model.mla):
        family = "gpt_oss" if model.attention_sinks else "mixtral"
        return settings | {
            "model_type": family,
            "num_local_experts": moe.experts,
            "intermediate_size": moe.expert_ffn_hidden,
        }
    settings["moe_intermediate_size"] = moe.expert_ffn_hidden
    if not model.mla and (moe.shared_gate or not moe.shared_ffn_hidden):
        return settings | {
            "model_type": "qwen2_moe" if moe.shared_gate else "qwen3_moe",
            "num_experts": moe.experts,
            "shared_expert_intermediate_size": moe.shared_ffn_hidden,
            "mlp_only_layers": list(range(moe.dense_layers)),
        }
    settings |= {
        "n_routed_experts": moe.experts,
        "n_shared_experts": moe.shared_ffn_hidden // moe.expert_ffn_hidden,
        "first_k_dense_replace": moe.dense_layers,
        "n_group": moe.groups or 1,
        "topk_group": moe.top_groups or 1,
    }
    if not model.mla:
        return settings | {"model_type": "glm4_moe", "use_qk_norm": model.qk_norm == "head"}
    return settings | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": model.heads,
        "head_dim": model.mla.qk_rope_head_dim,
        "q_lora_rank": model.mla.q_lora_rank or None,
        "kv_lora_rank": model.mla.kv_lora_rank,
        "qk_nope_head_dim": model.mla.qk_nope_head_dim,
        "qk_rope_head_dim": model.mla.qk_rope_head_dim,
        "v_head_dim": model.mla.v_head_dim,
    }


def config_of(model: Model) -> Any:
    """A plan keeps no class name, so the family is the one with the plan's features."""
    settings: dict[str, Any] = {
        "model_type": _dense_family(model),
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn_hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied_embeddings,
        "attention_bias": model.qkv_bias,
        "mlp_bias": model.mlp_bias,
        "final_logit_softcapping": model.numerics.logit_softcap if model.numerics else None,
        "use_cache": False,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    if model.moe:
        settings |= _expert_settings(model)
    return transformers.AutoConfig.for_model(**settings)


def _fused_attention(module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple[Any, None]:
    return kernels.attention(query, key, value).transpose(1, 2), None


def _apply_liger(model: Any, job: Job, tracer: Tracer) -> None:
    """Liger's own code makes every tensor. Its Triton kernels only fill them, so they need not run."""
    import triton
    from liger_kernel.ops import cross_entropy, fused_linear_cross_entropy
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    def as_on_a_gpu(original: Callable[..., Any], _input: Any, **settings: Any) -> Any:
        """There the head's gradient is summed in place, and a piece of the logits is as large as their input."""
        with tracer.paused():
            results = original(_input, **settings)
        results = tuple(None if result is None else result.detach() for result in results)
        torch.empty_like(_input)
        return results

    def with_valid_labels(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tracer.passing_checks():
            return original(*args, **kwargs)

    wrap(cross_entropy, "cross_entropy_forward", with_valid_labels)
    wrap(fused_linear_cross_entropy, "fused_linear_cross_entropy_forward", as_on_a_gpu)
    triton.runtime.jit.JITFunction.run = lambda *_, **__: None
    layers = dict.fromkeys(("rope", "rms_norm", "swiglu", "geglu"), job.fused_kernels)
    is_linear = job.fused_cross_entropy and job.loss_kernel in ("best", "linear")
    loss = {"fused_linear_cross_entropy": is_linear, "cross_entropy": job.fused_cross_entropy and not is_linear}
    _apply_liger_kernel_to_instance(model, **layers, **loss)


def _with_adapters(model: Any, run: Run) -> Any:
    import peft

    job = run.job
    targets = lora_modules(run.scenario) or ALL_LINEAR
    config = peft.LoraConfig(
        r=job.lora_rank, target_modules=targets, lora_dropout=job.lora_dropout, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def build(run: Run, tracer: Tracer, dtype: Any) -> tuple[Any, list[Any]]:
    """The model in training mode, and its layers."""
    job = run.job
    options = {"attn_implementation": "eager"}
    if job.attention != "unfused":
        transformers.AttentionInterface.register(FUSED_ATTENTION, _fused_attention)
        options["attn_implementation"] = FUSED_ATTENTION
        tracer.stand_ins.add("flash attention")
    if run.model.moe:
        options["experts_implementation"] = "grouped_mm"
    config = config_of(run.model)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    model.tie_weights()
    require_same_parameters(model, run.model, type(model).__name__)
    layers = list(model.model.layers)
    if job.fused_kernels or job.fused_cross_entropy:
        _apply_liger(model, job, tracer)
    if recomputed := run.recomputed[0]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers[recomputed:]:
            layer.gradient_checkpointing = False
    if job.lora_rank:
        model = _with_adapters(model, run)
    return model.train(), layers


def loss_of(model: Any, run: Run) -> Any:
    tokens = torch.zeros(run.strategy.micro_batch, run.job.seq_len, dtype=torch.long)
    outputs = model(input_ids=tokens, labels=tokens)
    if torch.is_autocast_enabled("cpu") and outputs.logits is not None:
        outputs.logits.float()  # Accelerate casts all that a model returns, though the Trainer reads only the loss
    return outputs.loss


def compute_dtype(job: Job) -> Any:
    return {"fp32": torch.float32, "fp16": torch.float16}.get(job.precision, torch.bfloat16)
