"""Accelerate's config, with the Trainer's matching flags and, under ZeRO, the DeepSpeed file."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from planner.frameworks.transformers import write_attention, write_deepspeed
from planner.frameworks.transformers.write_arguments import (
    as_flags,
    as_word,
    fsdp_arguments,
    head_environment,
    liger_config,
    loss_of,
    mixed_precision,
    parallelism,
    script_arguments,
    trainer_arguments,
    uses_deepspeed,
    uses_fsdp,
    uses_liger,
)
from planner.frameworks.writing.target import Export, Run, Start, Target
from planner.frameworks.writing.text import (
    Flags,
    block_yaml,
    comments,
    groups,
    heading,
    routing_notes,
    shell_array,
    shell_exports,
    shell_file,
    uneven_nodes,
    words,
)
from searchspaces.rules.trainer import ON_ACCELERATE, TITLES
from simulator.scenario import Scenario

SCAN_FALLBACK = "Without them transformers scans in plain PyTorch, and those layers take several times the memory"


def config(run: Run) -> dict[str, Any]:
    cluster = run.scenario.cluster
    values: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if cluster.gpus > 1 else "NO",
        "num_processes": cluster.gpus,
        "num_machines": max(1, cluster.gpus // cluster.gpus_per_node),
        "machine_rank": 0,
        "same_network": True,
    }
    if uses_deepspeed(run):  # Accelerate refuses a mixed_precision beside a DeepSpeed file
        values["distributed_type"] = "DEEPSPEED"
        values["deepspeed_config"] = {
            "deepspeed_config_file": write_deepspeed.config_file(write_deepspeed.config(run))[0],
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": run.strategy.zero == 3 and run.job.meta_device_init,
        }
    else:
        values["mixed_precision"] = mixed_precision(run)
    if uses_fsdp(run):
        values["distributed_type"] = "FSDP"
        values["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": run.strategy.zero == 3,
            "fsdp_offload_params": run.job.weight_offload,
            "fsdp_activation_checkpointing": False,  # the Trainer's flag does it, and refuses to have both
            "fsdp_cpu_ram_efficient_loading": run.job.base_weights != "nf4",
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
    if mesh := parallelism(run):
        values["parallelism_config"] = {f"parallelism_config_{name}": value for name, value in mesh.items()}
    return values


def _environment(run: Run) -> dict[str, str]:
    if run.job.expandable_segments is False:
        return head_environment(run)
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} | head_environment(run)


def _notes(run: Run) -> list[str]:
    job, model = run.job, run.model
    notes = [
        f"the model, the data and the learning rate come from your script. The figures are for {model.layers} layers "
        f"of width {model.hidden} and a vocabulary of {model.vocab}"
    ]
    if uses_liger(job):
        notes.append("--use_liger_kernel needs `pip install liger-kernel`")
    notes += write_attention.notes(model, job)
    notes += write_attention.document_notes(model, job)
    if model.mamba:
        notes.append(f"the figures assume the packages mamba-ssm and causal-conv1d. {SCAN_FALLBACK}")
    if model.linear_attention:
        notes.append(f"the figures assume the packages flash-linear-attention and causal-conv1d. {SCAN_FALLBACK}")
    if head_environment(run):
        notes.append("FSDP_IGNORED_MODULES lets Liger's loss read the head, which must then stay frozen")
    if job.objective != "sft":
        notes.append("the script must train on preference pairs, as `trl dpo` does")
    if job.trainer not in ON_ACCELERATE:
        notes.append(f"for {TITLES[job.trainer]}, `planner apply` writes the plan into your own file")
    return [*notes, *routing_notes(run)]


def _flag_comments(title: str, flags: Flags) -> str:
    return comments([title]) + "".join(f"#   {shlex.join(group)}\n" for group in groups(flags))


def _write(run: Run) -> Export:
    values = config(run)
    trainer_flags = as_flags(trainer_arguments(run))
    script_flags = as_flags(script_arguments(run))
    environment = _environment(run)
    notes = _notes(run)

    launch = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    launch.append("accelerate launch --config_file THIS_FILE")
    if values["num_machines"] > 1:
        launch.append("--machine_rank N --main_process_ip FIRST_NODE --main_process_port 29500")
    text = heading(run, run.scenario.framework.version, f"Run: {' '.join(launch)} YOUR_SCRIPT FLAGS", notes)
    text += _flag_comments("Give the script these flags of the Trainer's:", trainer_flags)
    text += _flag_comments("TRL's scripts also take these. Any other script must do the same itself:", script_flags)
    text += block_yaml(values)

    data = {"config": values, "args": words(trainer_flags), "script_args": words(script_flags), "env": environment}
    files = {}
    if uses_deepspeed(run):
        data["deepspeed"] = deepspeed = write_deepspeed.config(run)
        name, file_text = write_deepspeed.config_file(deepspeed)
        files[name] = file_text
    return Export(text, data, tuple(notes), files)


def mesh_environment(run: Run) -> dict[str, str]:
    """What `accelerate launch` would set for the mesh, for a job that torchrun starts."""
    mesh = {f"PARALLELISM_CONFIG_{name.upper()}": as_word(value) for name, value in parallelism(run).items()}
    return mesh | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"} if mesh else {}


def _start(run: Run) -> Start:
    arguments = trainer_arguments(run)
    setup = shell_exports(_environment(run) | mesh_environment(run))
    if uses_fsdp(run):
        arguments |= fsdp_arguments(run)
    if uses_deepspeed(run):
        name, text = write_deepspeed.config_file(write_deepspeed.config(run))
        setup += shell_file(name, text)
        arguments["deepspeed"] = name
    setup += shell_array("TRAINER_ARGS", as_flags(arguments))
    setup += "# TRL's scripts take these. For any other, empty the list, and do the same in the script.\n"
    setup += shell_array("SCRIPT_ARGS", as_flags(script_arguments(run)))
    program = '"${1:?name your training script}" "${TRAINER_ARGS[@]}" "${SCRIPT_ARGS[@]}" "${@:2}"'
    return Start("your training script and its other flags", setup, program, _notes(run))


def _limits(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if job.precision not in ("bf16", "fp16", "fp32"):
        yield "job.precision: it is exported in bf16, fp16 or fp32 only"
    yield from write_attention.limits(scenario)
    groups_experts = scenario.framework.stacks_experts and scenario.device.has_bf16
    if job.expert_kernel == "loop" and groups_experts and job.trainer == "llama-factory":
        yield "job.expert_kernel: LLaMA-Factory has no setting for it, and transformers 5 groups the experts"
    if loss_of(job) == "native":
        yield "job.loss_kernel: native is Megatron's; there are linear and chunked"
    if liger_config(job) and job.trainer == "transformers":
        yield (
            "job.fused_kernels: the Trainer's one flag turns on Liger's layers and its linear loss together; "
            "give --fused-kernels --fused-cross-entropy --loss-kernel linear, or neither kernel"
        )
    if job.optimizer == "muon":
        yield "job.optimizer: the Trainer has no Muon"
    if job.optimizer == "adam8bit" and job.optimizer_offload:
        yield "job.optimizer: 8-bit Adam has no kernel for the host"
    if job.master_weights == "remainders":
        yield "job.master_weights: remainders are Megatron's"
    if job.master_weights == "none" and job.precision == "fp16":
        yield "job.master_weights: fp16's loss scaling needs fp32 master weights"
    if job.optimizer_dtype == "bf16" and job.master_weights != "none":
        yield "job.optimizer_dtype: Adam's moments have the weights' type; give --master-weights none"
    if job.grad_dtype == "bf16" and job.master_weights != "none" and scenario.framework.name == "transformers":
        yield "job.grad_dtype: gradients have the weights' type; give --master-weights none"


def _objections(run: Run) -> Iterator[str]:
    strategy, job = run.strategy, run.job
    if uneven := uneven_nodes(run):
        yield f"{uneven}, but Accelerate starts the same number on each"
    if not uses_deepspeed(run) and not strategy.overlap_dp and strategy.gpus > 1:
        yield "DDP and FSDP always overlap their traffic"
    has_pytorchs_cp = strategy.cp > 1 and uses_fsdp(run) and job.trainer in ON_ACCELERATE
    if has_pytorchs_cp and write_attention.skips_other_documents(job) and not job.packing:  # a rule refuses packing
        yield "job.document_tokens: PyTorch's CP has only the causal mask, so it cannot keep documents apart"
    if job.activation_offload and strategy.activation_offload_share < 1:
        yield "it offloads the activations of all layers or none"


_JOB_KEYS = (
    *("seq_len", "global_batch", "precision", "attention", "attention_kernel", "compile"),
    *("document_tokens", "moe_routing", "expert_load_spread"),
    *("fused_cross_entropy", "loss_kernel", "fused_kernels", "expert_kernel", "expandable_segments"),
    *("lora_rank", "lora_targets", "lora_dropout", "base_weights"),
    *("optimizer", "fused_optimizer", "master_weights", "grad_dtype", "optimizer_dtype"),
    *("optimizer_offload", "weight_offload", "activation_offload"),
    *("sync_each_batch", "meta_device_init", "immediate_grad_update"),
    *("trainer", "objective", "sample_tokens", "packing", "padding", "samples", "epochs", "max_steps"),
)
TARGET = Target(
    "transformers",
    _write,
    job_keys=frozenset(_JOB_KEYS),
    reasons={"job.cross_entropy_chunks": "Liger's loss chooses its own pieces; give --loss-kernel linear"},
    limits=_limits,
    objections=_objections,
    start=_start,
)
DEEPSPEED_TARGET = replace(TARGET, framework="transformers-deepspeed")
ACCELERATE_TARGET = replace(
    TARGET, framework_for=dict.fromkeys(("deepspeed", "transformers-deepspeed"), "transformers-deepspeed")
)
