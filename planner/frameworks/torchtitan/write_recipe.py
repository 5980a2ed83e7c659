"""A Python recipe for torchtitan 0.4.0."""

import json
import re
from collections.abc import Iterator
from typing import Any

from planner.frameworks.torchtitan import write_choices as choices
from planner.frameworks.torchtitan.flavors import Flavor
from planner.frameworks.writing.target import Export, Run, Start, Target
from planner.frameworks.writing.text import content_name, heading, routing_notes, shell_file
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario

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
        *("MXFP8LinearConverter", "TokenDispatcherTransform", "transform_model_config_"),
    ),
    "torchtitan.distributed.activation_remat": ("ActivationRematConfig", "FullActivationRematConfig"),
    "torchtitan.distributed.context_parallel": ("HeadTailCPLoadBalancer",),
    _ATTENTION: ("FlexInnerAttention", "MLAAttention", "SlidingWindowFlexInnerAttention"),
    f"{_ATTENTION}.cp_attention": (
        *("AllGatherKVFlexInnerAttention", "AllGatherKVSlidingWindowFlexInnerAttention"),
        *("UlyssesFlexInnerAttention", "UlyssesSlidingWindowFlexInnerAttention"),
    ),
    f"{_ATTENTION}.cp_mla": ("AllGatherKVMLAFlexAttention", "UlyssesMLAAttention"),
    "torchtitan.models.common.config_utils": ("decoder_vocab_size",),
    "torchtitan.models.common.moe.token_dispatcher": ("DeepEPTokenDispatcher", "HybridEPTokenDispatcher"),
    "torchtitan.trainer": ("Trainer",),
    "torchtitan_recipes.data": ("c4_document_capacity",),
}
# For each kind of attention, its classes without CP, with all-gather CP and with all-to-all CP.
_CP_KERNELS = {
    "attention": ("FlexInnerAttention", "AllGatherKVFlexInnerAttention", "UlyssesFlexInnerAttention"),
    "window": (
        "SlidingWindowFlexInnerAttention",
        "AllGatherKVSlidingWindowFlexInnerAttention",
        "UlyssesSlidingWindowFlexInnerAttention",
    ),
    "latent": ("MLAAttention", "AllGatherKVMLAFlexAttention", "UlyssesMLAAttention"),
}
# `per_op` keeps attention and reruns half of the matmul work. The MLP's first matmul is about that half.
_PER_OP = 'ActivationRematConfig(save_regions=["*"], recompute_regions=["*w13.*"])'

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
            max_num_documents=c4_document_capacity(training.num_tokens_per_microbatch_per_dp_rank),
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
    return {
        "max_context_length": job.seq_len,
        "num_tokens_per_microbatch_per_dp_rank": run.strategy.micro_batch * job.seq_len,
        "num_tokens_per_train_step": job.global_batch * job.seq_len,
        "disable_cuda_graphs": not job.cuda_graphs,
        "enable_cpu_offload": job.optimizer_offload,
    }


def _model(run: Run, flavor: Flavor | None) -> str:
    arguments: dict[str, Any] = {"seq_len": run.job.seq_len, "parallelism": _Code("parallelism")}
    if run.strategy.cp > 1:
        arguments["attn_backend"] = "flex"
    if run.model.mtp_layers:
        arguments["num_mtp_layers"] = run.model.mtp_layers
    if run.job.precision == "fp8":
        linears = ["attention", "feed_forward.w13", "feed_forward.w2", "shared_experts"]
        arguments["converters"] = [_Code(f"MXFP8LinearConverter.Config(fqns={json.dumps(linears)})")]
        arguments["converters"] += [_Code("MXFP8GroupedLinearConverter.Config()")] * bool(run.model.moe)
    return _call("build_model_config", json.dumps(flavor.name if flavor else "your_flavor"), **arguments)


def _transforms(run: Run) -> Iterator[str]:
    s, job = run.strategy, run.job
    if s.cp > 1:
        kinds = ["latent"] if run.model.mla else sorted(parts_of(run.model) & _CP_KERNELS.keys())
        pairs = (f"{_CP_KERNELS[kind][0]}: {_CP_KERNELS[kind][2 if s.cp_mode == 'a2a' else 1]}" for kind in kinds)
        yield f"ContextParallelTransform(inner_attention_map={{{', '.join(pairs)}}})"
    if s.overlap_tp and s.tp > 1:
        yield "AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)"
    if job.moe_dispatcher != "alltoall":
        name = "DeepEPTokenDispatcher" if job.moe_dispatcher == "deepep" else "HybridEPTokenDispatcher"
        tokens = s.micro_batch * job.seq_len // (s.cp * s.tp)
        yield f"TokenDispatcherTransform(dispatcher={name}, num_max_tokens_per_rank={tokens})"
    if job.lora_rank:
        yield f"LoRATransform(rank={job.lora_rank})"


def _body(run: Run, flavor: Flavor | None) -> str:
    s, job, parallelism = run.strategy, run.job, _parallelism(run)
    if s.cp > 1 and s.cp_mode == "all_gather":
        parallelism["context_parallel_load_balancer"] = _Code("HeadTailCPLoadBalancer.Config()")
    edits = ""
    if transforms := [_Code(transform) for transform in _transforms(run)]:
        edits += f"    model = {_call('transform_model_config_', 'model', transforms=transforms)}\n"
    if not job.fused_cross_entropy:
        edits += '    model.local_compile_regions = [name for name in model.local_compile_regions if name != "loss"]\n'
    loss = "CrossEntropyLoss.Config(global_vocab_size=decoder_vocab_size(model))"
    if job.cross_entropy_chunks > 1:
        loss = f"ChunkedLossWrapper.Config(num_chunks={job.cross_entropy_chunks}, loss_fn={loss})"
    moments = ', moment_dtype="bfloat16"' if job.optimizer_dtype == "bf16" else ""
    seeds = '\n        debug=DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"]),'  # offload insists on it
    return _RECIPE.format(
        parallelism=_call("ParallelismConfig", **parallelism),
        training=_call("TrainingConfig", **_training(run)),
        model=_model(run, flavor),
        edits=edits,
        remat="FullActivationRematConfig()" if run.recomputes_all else _PER_OP if s.recompute_modules else "None",
        loss=loss,
        debug=seeds if job.optimizer_offload else "",
        assets=flavor.assets if flavor else "your_model",
        adam=f'AdamW.Config(pattern=".*", lr=3e-4{moments})',
    )


def _write(run: Run) -> Export:
    flavor = choices.flavor_of(run.model)
    notes = [choices.flavor_note(run, flavor, "replace your_model and your_flavor"), *routing_notes(run)]
    if run.job.compile:
        notes.append("0.4.0 compiles only the regions that a model names, and the figures assume whole layers")
    if run.job.optimizer_offload:
        notes.append(choices.OFFLOAD_NOTE)
    body = _body(run, flavor)
    used = set(re.findall(r"\w+", body))
    modules = _MODULES | {f"torchtitan.models.{flavor.family}" if flavor else "your_model": ("build_model_config",)}
    imports = "".join(
        f"from {module} import {', '.join(wanted)}\n"
        for module, names in sorted(modules.items())
        if (wanted := [name for name in names if name in used])
    )
    usage = "Save this as NAME.py, then run: torchrun ... -m torchtitan.train --module NAME --config plan"
    text = f"{heading(run, run.scenario.framework.version, usage, notes)}\n{imports}\n{body}"
    return Export(text, {"parallelism": _parallelism(run), "training": _training(run), "recipe": text}, tuple(notes))


def _start(run: Run) -> Start:
    written = _write(run)
    name = content_name("recipe", written.text)
    program = f'-m torchtitan.train --module {name} --config plan "$@"'
    return Start(
        "further options of torchtitan.train", shell_file(f"{name}.py", written.text), program, written.warnings
    )


def _limits(scenario: Scenario) -> Iterator[str]:
    model, job, flavor = scenario.model, scenario.job, choices.flavor_of(scenario.model)
    yield from choices.limits(scenario)
    if job.precision == "fp8" and job.fp8_recipe != "mxfp8":
        yield "job.fp8_recipe: 0.4.0 has only mxfp8; --to torchtitan-toml has tensorwise"
    if job.precision == "fp8" and model.moe and job.moe_dispatcher != "alltoall":
        yield "job.moe_dispatcher: with fp8 it is exported only with alltoall"
    if flavor and job.seq_len > (most := choices.MAX_SEQ_LEN[flavor.family]):
        yield f"job.seq_len: its {flavor.family} models take at most {most} tokens"


TARGET = Target(
    "torchtitan",
    _write,
    job_keys=choices.JOB_KEYS | {"cuda_graphs", "lora_rank", "optimizer_dtype", "cross_entropy_chunks"},
    reasons={"job.grad_dtype": "its sharded gradients take the type of its fp32 weights"},
    limits=_limits,
    start=_start,
)
