"""One rank's step under torchtitan 0.4.0, from the recipe that the planner exports.

That release is written for torch 2.15. Its models, parallelism and recompute run here as they are, on the FSDP and the
pipeline schedules of the torch that is installed, which lack a few of its arguments.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch_remat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.pipelining import schedules
from torchtitan.components import loss as losses
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import fsdp, pipeline_parallel
from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext
from torchtitan.models.base import model as base_model
from torchtitan.models.common import activation, rope
from torchtitan.models.common.attention import attention
from torchtitan.tools.utils import set_default_dtype

from planner.frameworks.torchtitan.dry_run import TRACED_MICRO_BATCHES, stage_without_peers
from planner.frameworks.torchtitan.flavors import FLAVORS
from planner.frameworks.torchtitan.write_choices import flavor_of
from planner.frameworks.torchtitan.write_recipe import TARGET
from planner.frameworks.tracing import kernels
from planner.frameworks.tracing.fake_device import require_same_parameters, wrap
from planner.frameworks.tracing.tracer import Tracer, is_weightless, mark_weightless
from planner.frameworks.writing.target import Run
from simulator.errors import InputError


def _recipe(run: Run) -> Any:
    """A recipe names a stock model. One with fewer layers is that model, cut short."""
    for flavor in FLAVORS:
        whole = run.model.replace(layers=max(run.model.layers, flavor.model()["layers"]))
        if flavor_of(whole) is flavor:
            names: dict[str, Any] = {}
            exec(TARGET.write(replace(run, scenario=replace(run.scenario, model=whole))).data["recipe"], names)
            config = names["plan"]()
            del config.model.layers[run.model.layers :]
            return config
    raise InputError("torchtitan ships no model of these sizes")


def _with_known_arguments(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    known = inspect.signature(original).parameters
    return original(*args, **{name: value for name, value in kwargs.items() if name in known})


def _with_tied_weights(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Splitting the model for TP gives each module a parameter of its own, and only a later step ties them again."""
    if model.enable_weight_tying:
        model.tok_embeddings.weight = model.lm_head.weight
    original(model, *args, **kwargs)


def _use_installed_torch(world: Any, world_size: int) -> None:
    """Its FSDP takes plain tensors only on a mesh of the data-parallel ranks alone."""

    def mesh_of(shard_axis: str, shards: int) -> tuple[Any, None]:
        sizes = (world_size // (world.dp_replicate * shards), world.dp_replicate, shards)
        whole = init_device_mesh("cpu", sizes, mesh_dim_names=("others", "dp_replicate", shard_axis))
        return whole[("dp_replicate", shard_axis) if world.dp_replicate > 1 else shard_axis], None

    shards = world.dp_shard * world.cp
    dense = mesh_of("dp_shard", shards)
    sparse = mesh_of("edp_shard", shards * world.tp // world.ep) if world.ep > 1 else (None, None)
    wrap(fsdp, "apply_fsdp_to_decoder", _with_tied_weights)
    fsdp.resolve_fsdp_mesh = lambda *_, **__: dense
    fsdp.resolve_sparse_fsdp_mesh = lambda *_: sparse
    fsdp.MixedPrecisionPolicy = lambda **given: _with_known_arguments(MixedPrecisionPolicy, **given)
    pipeline_parallel.PipelineStage = stage_without_peers
    for schedule in (schedules.ScheduleInterleaved1F1B, schedules.ScheduleZBVZeroBubble, schedules.ScheduleDualPipeV):
        wrap(schedule, "__init__", _with_known_arguments)


def _attend(self: Any, q_THK: Any, k_THK: Any, v_THV: Any, *, out_transform: Any = None, **_: Any) -> Any:
    """torchtitan looks up the arguments' shardings by these names."""
    heads_first = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q_THK, k_THK, v_THV))
    output, sums = kernels.FLASH_ATTENTION(*heads_first)
    output = output.squeeze(0).transpose(0, 1)
    return out_transform(output, sums.squeeze(0).transpose(0, 1)) if out_transform else output


def _rotate(module: Any, query: Any, key: Any = None, *_: Any, **__: Any) -> Any:
    return query * 1 if key is None else (query * 1, key * 1)


def _stand_in_for_kernels(regions: list[str], tracer: Tracer) -> None:
    base_model.apply_local_compile = lambda _: None
    for kernel in (attention.VarlenInnerAttention, attention.FlexInnerAttention):
        kernel.forward = _attend
    if "rope" in regions:
        rope.RoPE.forward = _rotate
    if "fused_binary_activation" in regions:
        activation.BinaryActivationFn.__call__ = lambda _, gate_up, **__: kernels.gated_activation(gate_up)
    if "loss" in regions:
        losses.cross_entropy_loss = lambda logits, *_, **__: kernels.compiled_loss(logits)
    tracer.stand_ins.add(f"its compiled regions ({', '.join(regions)})")
    tracer.stand_ins.add(f"the FSDP and pipeline of torch {torch.__version__.partition('+')[0]}, for those of 2.15")


def _allow_fake_placeholders(tracer: Tracer) -> None:
    """A recompute skips saved regions, and passes on tensors without memory in place of their outputs."""

    def placeholder(like: Any, message: str, *, requires_grad: bool = False) -> Any:
        with tracer.paused():
            tensor = torch.empty_strided(like.shape, like.stride, dtype=like.dtype, requires_grad=requires_grad)
        return mark_weightless(tensor)

    torch_remat._api._make_placeholder_tensor = placeholder
    torch_remat._api._is_placeholder = is_weightless
    torch_remat._view._is_placeholder = is_weightless


def prepare(run: Run, tracer: Tracer) -> Callable[[], None]:
    with tracer.real_tensors():
        config = _recipe(run)
        topology = DistributedTopology(world_size=run.strategy.gpus)
        world = ParallelismContext.from_config(config.parallelism, topology, dump_folder="")
        world.build_mesh()
        _use_installed_torch(world, run.strategy.gpus)
    _stand_in_for_kernels(config.model.local_compile_regions, tracer)
    _allow_fake_placeholders(tracer)
    loss_of = config.loss.build()
    with world.activate_spmd(), set_default_dtype(TORCH_DTYPE_MAP[config.training.dtype]):
        model = config.model.build()
    if not run.job.lora_rank:
        require_same_parameters(model, run.model, f"torchtitan's {type(model).__name__}")
    settings = {
        "parallelism_context": world,
        "training": config.training,
        "parallelism": config.parallelism,
        "activation_remat": config.activation_remat,
        "local_compile_regions": config.model.local_compile_regions,
        "dump_folder": "",
    }
    is_last = True
    if world.pp_enabled:
        schedule, parts, is_first, is_last = model.pipeline(
            **settings, device=torch.device("cpu"), model_config=config.model, loss_fn=loss_of
        )
    else:
        parts = [model.parallelize(**settings)]
    del model
    if is_last and isinstance(loss_of, losses.ChunkedLossWrapper):
        loss_of.set_lm_head(parts[-1].lm_head)
        parts[-1]._skip_lm_head = True
    trained = [parameter for part in parts for parameter in part.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained}], fused=True)
    tracer.forget_set_up()
    tokens_each = config.training.num_tokens_per_microbatch_per_dp_rank // run.strategy.cp  # as the loader shares them

    def run_pipeline() -> None:
        tokens = torch.zeros(run.micro_batches * tokens_each, dtype=torch.long)
        inputs = [tokens] if is_first else []
        ending = {"target": tokens, "losses": []} if is_last else {}
        schedule.step(*inputs, **ending, aux_loss_denominators=torch.ones(run.micro_batches), return_outputs=False)

    def accumulate() -> None:
        for _ in range(min(run.micro_batches, TRACED_MICRO_BATCHES)):
            tokens = torch.zeros(tokens_each, dtype=torch.long)
            loss, _metrics = loss_of(parts[0](tokens, aux_loss_denominators=torch.ones(1)), tokens)
            loss.backward()

    def step() -> None:
        optimizer.zero_grad()
        tracer.phase = "forward"
        with world.activate_spmd():
            (run_pipeline if world.pp_enabled else accumulate)()
        tracer.phase = "optimizer"
        optimizer.step()

    return step
