"""What a dry run can trace, what it needs installed, and what to do instead where it cannot."""

from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from planner.plan import Plan


class DryRun(NamedTuple):
    prepare: str  # `module:function`
    packages: tuple[str, ...]


DRY_RUNS = {
    "transformers": DryRun("planner.frameworks.transformers.dry_run:prepare", ("torch", "transformers")),
    "transformers-deepspeed": DryRun(
        "planner.frameworks.deepspeed.dry_run:prepare", ("torch", "transformers", "deepspeed")
    ),
    "torchtitan": DryRun("planner.frameworks.torchtitan.dry_run:prepare", ("torch", "torchtitan")),
}
_WITH_HUGGING_FACE = {"deepspeed": "transformers-deepspeed", "fsdp": "transformers"}
_ONE_GPU_WAYS = {
    "megatron": "add --fake-process-group to the exported flags, and start one process with the job's WORLD_SIZE",
    "torchtitan": "run the exported config with torchtitan's fake backend, and NGPU set to the job's size",
}
_ANY_ONE_GPU_WAY = (
    "start your script after torch.distributed.init_process_group('fake', rank=0, world_size=N), "
    "and read torch.cuda.max_memory_reserved()"
)


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def missing_packages(plan: Plan) -> list[str]:
    packages = list(DRY_RUNS[plan.framework].packages)
    if "transformers" in packages and plan.job.lora_rank:
        packages.append("peft")
    if "transformers" in packages and (plan.job.fused_kernels or plan.job.fused_cross_entropy):
        packages += ["liger-kernel", "triton"]
    return [package for package in packages if installed(package) is None]


def one_gpu_way(framework: str) -> str:
    return f"One real GPU can run one rank of the job: {_ONE_GPU_WAYS.get(framework, _ANY_ONE_GPU_WAY)}"


def obstacles(plan: Plan) -> Iterator[str]:
    """Each part of the plan that a dry run cannot follow."""
    if plan.framework in _WITH_HUGGING_FACE:
        other = _WITH_HUGGING_FACE[plan.framework]
        yield f"under {plan.framework} the model is your own code (for Hugging Face modules, give --framework {other})"
        return
    if plan.framework not in DRY_RUNS:
        yield f"the layers of {plan.framework} run only on an accelerator"
        return
    model = plan.model
    job = plan.job
    strategy = plan.chosen
    is_torchtitan = plan.framework == "torchtitan"
    has_own_chunks = job.loss_kernel == "chunked" and job.trainer != "transformers"  # the Trainer's is Liger's kernel
    # There the experts are gathered inside the checkpoint, and torch 2.13 insists that it reruns the same operators.
    gathers_in_checkpoint = plan.framework_version == "torchtitan 0.2.2" and strategy.ep > 1
    # Elsewhere CP is PyTorch's ring or DeepSpeed's wrapper around the attention kernel, which has a stand-in here.
    shares_out_keys_itself = is_torchtitan and plan.framework_version != "torchtitan 0.2.2"
    parts = {
        "per_op recompute with EP in this release": gathers_in_checkpoint and "per_op" in strategy.recompute_modules,
        f"{job.precision} kernels": job.is_quantised,
        "torch.compile": job.compile,
        "CUDA graphs": job.cuda_graphs,
        "offloading": job.optimizer_offload or job.weight_offload or job.activation_offload,
        f"{job.base_weights} base weights": job.lora_rank and job.base_weights != "bf16",
        f"the {job.optimizer} optimizer": job.optimizer != "adam",
        f"the {job.objective} objective": job.objective != "sft",
        "16-bit moments beside fp32 weights": job.optimizer_dtype == "bf16" and job.master_weights != "none",
        "a chunked loss": not is_torchtitan and (job.cross_entropy_chunks > 1 or has_own_chunks),
        "experts in a loop, whose shapes depend on the data": model.moe and job.expert_kernel == "loop",
        "Liger's fused experts": model.moe and job.fused_kernels and not is_torchtitan,
        "context parallelism": strategy.cp > 1 and not shares_out_keys_itself,
        "TP overlap": strategy.overlap_tp and strategy.tp > 1,
        f"the {job.moe_dispatcher} dispatcher": model.moe and job.moe_dispatcher != "alltoall",
        "sub-models, or a frozen model": model.encoders or model.frozen,
        "recurrent layers": model.mamba or model.linear_attention,
        "custom layers": model.measured_layers or plan.hook,
        "a model that is itself known from a trace": model.traced,
        "multi-token prediction": model.mtp_layers,
    }
    yield from (f"it cannot follow {name}" for name, applies in parts.items() if applies)
