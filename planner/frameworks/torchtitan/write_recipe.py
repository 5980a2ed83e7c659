"""A Python recipe for torchtitan 0.4.0."""

import json
import re
from collections.abc import Iterator
from typing import Any

from planner.frameworks.torchtitan import write_adapters as adapters
from planner.frameworks.torchtitan import write_choices as choices
from planner.frameworks.torchtitan import write_numerics as numerics
from planner.frameworks.torchtitan.flavors import Flavor
from planner.frameworks.writing.environment import allocator
from planner.frameworks.writing.target import Export, Run, Start, Target
from planner.frameworks.writing.text import content_name, heading, shell_exports, shell_file
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario
from simulator.spec import Job

_ATTENTION = "torchtitan.models.common.attention"
# Where each name that a recipe may use comes from. A recipe imports those that it does use.
_MODULES = {
    "torchtitan.components.data": ("ConcatThenSplitPackingConfig", "GrainDataLoader"),
    "torchtitan.components.data.text_datasets": ("DATASETS",),
    "torchtitan.components.loss": ("ChunkedLossWrapper", "CrossEntropyLoss"),
    "torchtitan.components.optim": ("AdamW", "Optim", "OptimizersContainer"),
    "torchtitan.config": ("DebugConfig", "TrainingConfig"),
    "torchtitan.config.parallelism": ("ParallelismConfig",),
    "torchtitan.config.transform": (
        *("AsyncTensorParallelTransform", "ContextParallelTransform", "LoRATransform", "MXFP8GroupedLinearConverter"),
        *("MXFP8LinearConverter", "NVFP4GroupedLinearConverter", "NVFP4LinearConverter"),
        *("TokenDispatcherTransform", "transform_model_config_"),
    ),
    "torchtitan.distributed.activation_remat": ("ActivationRematConfig", "FullActivationRematConfig"),
    "torchtitan.distributed.context_parallel": ("HeadTailCPLoadBalancer",),
    _ATTENTION: ("FlexInnerAttention", "MLAAttention", "SlidingWindowFlexInnerAttention"),
    f"{_ATTENTION}.cp_attention": (
        *("AllGatherKVFlexInnerAttention", "AllGatherKVSlidingWindowFlexInnerAttention"),
        *("UlyssesFlexInnerAttention", "UlyssesSlidingWindowFlexInnerAttention"),
    ),
    f"{_ATTENTION}.cp_mla": ("AllGatherKVMLAFlexAttention", "UlyssesMLAAttention"),
    "torchtitan.models.common.activation": ("Sigmoid", "Softmax"),
    "torchtitan.models.common.aux_loss": ("AuxLoss",),
    "torchtitan.models.common.moe": ("MoE", "TokenChoiceTopKRouter"),
    "torchtitan.models.common.nn_modules": ("RMSNorm",),
    "torchtitan.models.common.rope": ("RoPE",),
    "torchtitan.models.deepseek_v3.attention": ("DeepSeekMLAAttention",),
    "torchtitan.models.deepseek_v3.moe": ("DeepSeekV3Router",),
    "torchtitan.models.deepseek_v3.mtp": ("MTPLoss",),
    "torchtitan.models.common.config_utils": ("decoder_vocab_size",),
    "torchtitan.models.common.moe.token_dispatcher": ("DeepEPTokenDispatcher", "HybridEPTokenDispatcher"),
    "torchtitan.trainer": ("Trainer",),
    "torchtitan_recipes.data": ("c4_document_capacity",),
}
# For each kind of attention, its class without CP, and the class that replaces it in each CP mode.
_CP_KERNELS = {
    "attention": (
        "FlexInnerAttention",
        {"all_gather": "AllGatherKVFlexInnerAttention", "a2a": "UlyssesFlexInnerAttention"},
    ),
    "window": (
        "SlidingWindowFlexInnerAttention",
        {"all_gather": "AllGatherKVSlidingWindowFlexInnerAttention", "a2a": "UlyssesSlidingWindowFlexInnerAttention"},
    ),
    "latent": ("MLAAttention", {"all_gather": "AllGatherKVMLAFlexAttention", "a2a": "UlyssesMLAAttention"}),
}
# `per_op` keeps attention and reruns half of the matmul work. The MLP's first matmul is about that half.
# Routed experts run again whole, as their inputs and outputs are top_k times the size of a hidden state.
_PER_OP = 'ActivationRematConfig(save_regions=["*"], recompute_regions=["*w13.*", "*routed_experts.*"])'

_RECIPE = """
def plan() -> Trainer.Config:
    parallelism = {parallelism}
    training = {training}
    model = {model}
{edits}    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=training,
        activation_remat={remat},
        loss={loss},{debug}
        # The rest is not the plan's: set your own tokenizer, data and optimizer.
        hf_assets_path="./assets/hf/{assets}",
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"]),
            max_num_documents=c4_document_capacity(training.num_tokens_per_microbatch_per_dp_rank),{mtp}
        ),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[{adam}])),
    )
"""


class _Code(str):
    """Python source, as opposed to a value."""


def _call(name: str, *positional: str, **arguments: Any) -> str:
    """A call in the body of a function, an argument to a line."""

    def spell(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], list | _Code):
            return "[\n" + "".join(f"            {spell(item)},\n" for item in value) + "        ]"
        return str(value) if isinstance(value, _Code | bool) else json.dumps(value)

    lines = [*positional, *(f"{key}={spell(value)}" for key, value in arguments.items())]
    return f"{name}(\n" + "".join(f"        {line},\n" for line in lines) + "    )"


def _parallelism(run: Run) -> dict[str, Any]:
    values = choices.degrees(run) | {"enable_sequence_parallel": run.strategy.sequence_parallel}
    if run.strategy.pp > 1:
        values["num_pp_microbatches"] = run.micro_batches
        values["pipeline_parallel_module_fqns_per_model_part"] = choices.stage_modules(run, "lm_head")
    return values


def _training(run: Run) -> dict[str, Any]:
    job = run.job
    values = {
        "max_context_length": job.seq_len,
        "num_tokens_per_microbatch_per_dp_rank": run.strategy.micro_batch * job.seq_len,
        "num_tokens_per_train_step": job.global_batch * job.seq_len,
        "disable_cuda_graphs": not job.cuda_graphs,
        "enable_cpu_offload": job.optimizer_offload,
        **choices.dtypes(run),
    }
    if job.grad_dtype == "bf16":  # or FSDP accumulates and reduces them in fp32, even beside bf16 weights
        values["mixed_precision_reduce"] = "bfloat16"
    return values


def _quantised_linears(run: Run) -> list[str]:
    """Parts of the paths of the linear layers that run in fp8 or fp4."""
    attention = ["attention"]
    if run.model.mla and run.job.precision == "nvfp4":
        # The kernels take multiples of 128, so the small wkv_a with its 576 outputs stays in bf16.
        attention = ["attention.wq", "inner_attention.wkv_b", "attention.wo"]
    return [*attention, "feed_forward.w13", "feed_forward.w2", "shared_experts"]


def _model(run: Run, flavor: Flavor | None) -> str:
    arguments: dict[str, Any] = {"seq_len": run.job.seq_len, "parallelism": _Code("parallelism")}
    if run.strategy.cp > 1:
        arguments["attn_backend"] = "flex"
    elif run.job.document_tokens:
        arguments["attn_backend"] = "varlen"
    if run.model.mtp_layers:
        arguments["num_mtp_layers"] = run.model.mtp_layers
    if run.job.is_quantised:
        kind = "MXFP8" if run.job.precision == "fp8" else "NVFP4"
        linears = _quantised_linears(run)
        arguments["converters"] = [_Code(f"{kind}LinearConverter.Config(fqns={json.dumps(linears)})")]
        if run.model.moe:
            arguments["converters"].append(_Code(f"{kind}GroupedLinearConverter.Config()"))
    return _call("build_model_config", json.dumps(flavor.name if flavor else "your_flavor"), **arguments)


def _transforms(run: Run) -> Iterator[str]:
    s = run.strategy
    job = run.job
    if s.cp > 1:
        kinds = ["latent"] if run.model.mla else sorted(parts_of(run.model) & _CP_KERNELS.keys())
        pairs = (f"{plain}: {by_mode[s.cp_mode]}" for plain, by_mode in map(_CP_KERNELS.__getitem__, kinds))
        yield f"ContextParallelTransform(inner_attention_map={{{', '.join(pairs)}}})"
    if s.overlap_tp and s.tp > 1:
        yield "AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)"
    if job.moe_dispatcher != "alltoall":
        name = "DeepEPTokenDispatcher" if job.moe_dispatcher == "deepep" else "HybridEPTokenDispatcher"
        tokens = s.micro_batch * job.seq_len // (s.cp * s.tp)
        yield f"TokenDispatcherTransform(dispatcher={name}, num_max_tokens_per_rank={tokens})"
    if job.lora_rank:
        targets = json.dumps(adapters.target_modules(run.model, job))
        yield f"LoRATransform(rank={job.lora_rank}, target_modules={targets})"


def _loss(run: Run) -> str:
    vocab = "global_vocab_size=decoder_vocab_size(model)"
    loss = f"CrossEntropyLoss.Config({vocab})"
    if run.model.mtp_layers:
        weight = run.model.numerics.mtp_loss_weight
        loss = f"MTPLoss.Config({vocab})" if weight is None else f"MTPLoss.Config({vocab}, mtp_scale={weight})"
    if run.job.cross_entropy_chunks > 1:
        return f"ChunkedLossWrapper.Config(num_chunks={run.job.cross_entropy_chunks}, loss_fn={loss})"
    return loss


def _remat(run: Run) -> str:
    if run.recomputes_all:
        return "FullActivationRematConfig()"
    return _PER_OP if run.strategy.recompute_modules else "None"


def _adam(job: Job) -> str:
    options = ['pattern=".*"', "lr=3e-4"]
    if job.optimizer_dtype == "bf16":
        options.append('moment_dtype="bfloat16"')
    if not job.fused_optimizer:
        options.append("fused=False, foreach=True")
    return f"AdamW.Config({', '.join(options)})"


def _body(run: Run, flavor: Flavor | None) -> str:
    s = run.strategy
    job = run.job
    parallelism = _parallelism(run)
    if s.cp > 1 and s.cp_mode == "all_gather":
        parallelism["context_parallel_load_balancer"] = _Code("HeadTailCPLoadBalancer.Config()")
    edits = numerics.edits(run.model, flavor)
    if transforms := [_Code(transform) for transform in _transforms(run)]:
        edits += f"    model = {_call('transform_model_config_', 'model', transforms=transforms)}\n"
    if not job.fused_cross_entropy:
        edits += '    model.local_compile_regions = [name for name in model.local_compile_regions if name != "loss"]\n'
    seeds = '\n        debug=DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"]),'  # offload insists on it
    return _RECIPE.format(
        parallelism=_call("ParallelismConfig", **parallelism),
        training=_call("TrainingConfig", **_training(run)),
        model=_model(run, flavor),
        edits=edits,
        remat=_remat(run),
        loss=_loss(run),
        debug=seeds if job.optimizer_offload else "",
        assets=flavor.assets if flavor else "your_model",
        mtp=f"\n            num_mtp_layers={run.model.mtp_layers}," if run.model.mtp_layers else "",
        adam=_adam(job),
    )


def _write(run: Run) -> Export:
    job = run.job
    flavor = choices.flavor_of(run.model)
    notes = [choices.flavor_note(run, flavor, "replace your_model and your_flavor"), *choices.notes(run)]
    if job.compile:
        notes.append("0.4.0 compiles only the regions that a model names, and the figures assume whole layers")
    if job.has_layer_graphs:
        notes.append("its CUDA graph holds the whole step, and the figures assume a graph for each layer")
    if job.lora_rank:
        notes += adapters.notes(run.model, job)
    body = _body(run, flavor)
    used = set(re.findall(r"\w+", body))
    modules = _MODULES | {f"torchtitan.models.{flavor.family}" if flavor else "your_model": ("build_model_config",)}
    imports = "".join(
        f"from {module} import {', '.join(wanted)}\n"
        for module, names in sorted(modules.items())
        if (wanted := [name for name in names if name in used])
    )
    usage = f"Save this as NAME.py, then run: {choices.command(run, '--module NAME --config plan')}"
    text = f"{heading(run, run.scenario.framework.version, usage, notes)}\n{imports}\n{body}"
    return Export(text, {"parallelism": _parallelism(run), "training": _training(run), "recipe": text}, tuple(notes))


def _start(run: Run) -> Start:
    written = _write(run)
    name = content_name("recipe", written.text)
    setup = shell_exports(allocator(run)) + shell_file(f"{name}.py", written.text)
    program = f'-m torchtitan.train --module {name} --config plan "$@"'
    return Start("further options of torchtitan.train", setup, program, written.warnings)


def _limits(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    flavor = choices.flavor_of(model)
    yield from choices.limits(scenario)
    if job.precision == "fp8" and job.fp8_recipe != "mxfp8":
        yield "job.fp8_recipe: 0.4.0 has only mxfp8; --to torchtitan-toml has tensorwise"
    if job.is_quantised and job.moe_dispatcher != "alltoall":
        yield f"job.moe_dispatcher: with {job.precision} it is exported only with alltoall"
    if job.optimizer_dtype == "bf16" and not job.fused_optimizer:
        yield "job.optimizer_dtype: bf16 moments need the fused optimizer"
    if job.lora_rank:
        yield from adapters.limits(model, job)
    if flavor and job.seq_len > (most := choices.MAX_SEQ_LEN[flavor.family]):
        yield f"job.seq_len: its {flavor.family} models take at most {most} tokens"


TARGET = Target(
    "torchtitan",
    _write,
    job_keys=choices.JOB_KEYS
    | {"cuda_graphs", "cuda_graph_scope", "lora_rank", "lora_targets", "cross_entropy_chunks", "document_tokens"},
    job_values=choices.JOB_VALUES
    | {
        "precision": ("bf16", "fp32", "fp8", "nvfp4"),
        "fp8_recipe": ("tensorwise", "delayed", "blockwise", "mxfp8"),  # `_limits` says where the others are
        "cuda_graph_scope": ("layers", "step"),
    },
    version="0.4.0",
    reasons=choices.REASONS,
    limits=_limits,
    start=_start,
)
