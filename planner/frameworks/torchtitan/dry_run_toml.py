"""One rank's step under torchtitan 0.2.2, from the TOML config that the planner exports."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.config import TORCH_DTYPE_MAP, ConfigManager, JobConfig
from torchtitan.distributed import ParallelDims, parallel_dims, pipeline_parallel, utils
from torchtitan.models.llama3.infra.parallelize import _op_sac_save_list as llama_save_list
from torchtitan.models.moe import kernels as moe_kernels
from torchtitan.models.qwen3.infra.parallelize import _op_sac_save_list as qwen_save_list
from torchtitan.tools.utils import set_default_dtype

from planner.frameworks.torchtitan.dry_run import TRACED_MICRO_BATCHES, stage_without_peers
from planner.frameworks.torchtitan.toml_models import family_and_shape
from planner.frameworks.torchtitan.write_toml import TARGET
from planner.frameworks.tracing import kernels
from planner.frameworks.tracing.fake_device import require_same_parameters
from planner.frameworks.tracing.tracer import Tracer
from planner.frameworks.writing.target import Run


def _compiled_loss(logits: Any, labels: Any) -> Any:
    return kernels.compiled_loss(logits.to_local() if isinstance(logits, DTensor) else logits)


def _give_stages_their_shapes(run: Run, dtype: Any) -> None:
    strategy = run.strategy
    rows = (strategy.micro_batch, run.job.seq_len)
    hidden_shape = (strategy.micro_batch, run.job.seq_len // strategy.tp, run.model.hidden)

    def stage(module: Any, index: int, count: int, device: Any, group: Any) -> Any:
        hidden = torch.empty(hidden_shape, dtype=dtype, device="meta", requires_grad=True)
        received = hidden if index else torch.empty(rows, dtype=torch.long, device="meta")
        made = stage_without_peers(module, index, count, device, received, hidden, group=group)
        made._runtime_validate = False
        return made

    pipeline_parallel.PipelineStage = stage


def _world(config: Any, world_size: int) -> Any:
    parallel_dims.device_type = "cpu"
    degrees = config.parallelism
    world = ParallelDims(
        dp_replicate=degrees.data_parallel_replicate_degree,
        dp_shard=degrees.data_parallel_shard_degree,
        cp=degrees.context_parallel_degree,
        tp=degrees.tensor_parallel_degree,
        pp=degrees.pipeline_parallel_degree,
        ep=degrees.expert_parallel_degree,
        etp=degrees.expert_tensor_parallel_degree,
        world_size=world_size,
    )
    world.build_mesh()
    return world


def prepare(run: Run, tracer: Tracer) -> Callable[[], None]:
    config = ConfigManager()._dict_to_dataclass(JobConfig, TARGET.write(run).data)
    for save_list in (llama_save_list, qwen_save_list):
        save_list.add(kernels.FLASH_ATTENTION)
    moe_kernels.fill_indices_wrapper = lambda *given: torch.empty(given[-1], dtype=torch.int32)
    loss_of = cross_entropy_loss
    if "loss" in config.compile.components:
        loss_of = _compiled_loss
        tracer.stand_ins.add("the compiled loss")
    with tracer.real_tensors():
        world = _world(config, run.strategy.gpus)
    family, shape = family_and_shape(run.model)
    shape.update_from_config(config)
    stored_dtype = TORCH_DTYPE_MAP[config.training.dtype]
    with set_default_dtype(stored_dtype):
        model = family.model_cls(shape)
    require_same_parameters(model, run.model, f"torchtitan's {type(model).__name__}")
    if world.pp_enabled:
        cast_dtype = TORCH_DTYPE_MAP[config.training.mixed_precision_param]  # only FSDP casts to it
        _give_stages_their_shapes(run, cast_dtype if world.fsdp_enabled else stored_dtype)
        schedule, parts, is_first, is_last = family.pipelining_fn(
            model, world, config, torch.device("cpu"), shape, family.parallelize_fn, loss_of
        )
    else:
        parts = [family.parallelize_fn(model, world, config)]
    del model
    optimizer = torch.optim.AdamW([parameter for part in parts for parameter in part.parameters()], fused=True)
    tracer.forget_set_up()
    train_context = utils.get_train_context(world.tp_enabled)
    autocast = utils.maybe_enable_amp(world, config.training.mixed_precision_param, "cpu")

    def run_pipeline(tokens: Any) -> None:
        inputs = [tokens] if is_first else []
        ending = {"target": tokens, "losses": []} if is_last else {}
        schedule.step(*inputs, **ending, return_outputs=False)

    def accumulate(tokens: Any) -> None:
        for _ in range(min(run.micro_batches, TRACED_MICRO_BATCHES)):
            with autocast:
                loss = loss_of(parts[0](tokens), tokens)
            loss.backward()

    def step() -> None:
        optimizer.zero_grad()
        tracer.phase = "forward"
        tokens = torch.zeros(config.training.local_batch_size, run.job.seq_len, dtype=torch.long)
        with train_context():
            (run_pipeline if world.pp_enabled else accumulate)(tokens)
        tracer.phase = "optimizer"
        optimizer.step()

    return step
