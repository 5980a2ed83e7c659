"""The modules to which a recipe for torchtitan 0.4.0 gives LoRA adapters.

Left to itself, `LoRATransform` adapts every matrix, also the routed experts', the router's and the head's, and it fails
on a tied head. The estimate has adapters on none of those, so a recipe always lists its targets.
"""

from collections.abc import Iterator

from searchspaces.rules.rules import parts_of
from simulator.spec import Job, Model

# Each of its matrices, with the `lora_targets` that it holds.
_MATRICES = {"wqkv": {"q", "k", "v"}, "wo": {"o"}, "w13": {"gate", "up"}, "w2": {"down"}}


def _adapted_matrices(job: Job) -> list[str]:
    return [name for name, targets in _MATRICES.items() if targets <= set(job.lora_targets)]


def _input_projections(model: Model) -> list[str]:
    """Latent attention's down-projections are left out: torchtitan fails on a matrix that TP would not split."""
    if not model.mla:
        return ["qkv_linear.wqkv"]
    queries = "attention.wq_b" if model.mla.q_lora_rank else "attention.wq"
    return [queries, "inner_attention.wkv_b"]


def _mlps(model: Model) -> list[str]:
    parts = parts_of(model)
    names = []
    if "mlp" in parts:
        names.append("feed_forward")
    if "moe" in parts and model.moe and model.moe.shared_ffn_hidden:
        names.append("shared_experts")
    return names


def target_modules(model: Model, job: Job) -> list[str]:
    """torchtitan matches the end of a module's path, so a bare `w13` or `w2` would also be the routed experts'."""
    matrices = _adapted_matrices(job)
    modules = []
    if "wqkv" in matrices:
        modules += _input_projections(model)
    if "wo" in matrices:
        modules.append("attention.wo")
    for mlp in _mlps(model):
        modules += [f"{mlp}.{name}" for name in ("w13", "w2") if name in matrices]
    return modules


def notes(model: Model, job: Job) -> list[str]:
    lines = []
    if job.master_weights == "fp32" and job.precision != "fp32":
        lines.append("it stores the frozen weights in fp32, like the adapters; --master-weights none makes both bf16")
    if model.mla and "q" in job.lora_targets:
        lines.append("it cannot adapt latent attention's down-projections, whose small adapters the figures include")
    return lines


def limits(model: Model, job: Job) -> Iterator[str]:
    matrices = _adapted_matrices(job)
    covered = set().union(*(_MATRICES[name] for name in matrices))
    if covered != set(job.lora_targets):
        yield "job.lora_targets: q, k and v share a matrix, as do gate and up"
    elif model.mla and "wqkv" in matrices and len(matrices) < len(_MATRICES):
        yield "job.lora_targets: latent attention's q, k and v are planned only together with all other matrices"
    elif not target_modules(model, job):
        yield "job.lora_targets: routed experts get no adapters, and the model has no other MLP"
