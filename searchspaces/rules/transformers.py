"""What the Trainer of transformers 5.27.1 accepts: DDP (zero 0), or FSDP that keeps (2) or frees (3) its weights."""

from collections.abc import Iterator

from searchspaces.rules.liger import check_liger
from searchspaces.rules.rules import Rules, micro_batches
from searchspaces.rules.trainer import ON_ACCELERATE, TITLES, check_sequence_split, check_trainer
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_rest(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    job = scenario.job
    yield from check_trainer(scenario, strategy)
    if job.optimizer_offload != job.weight_offload:
        yield "FSDP offloads weights and optimizer together; give both --optimizer-offload and --weight-offload"
    if strategy.zero == 0:
        yield from _check_ddp(scenario, strategy)
    else:
        yield from _check_fsdp(scenario, strategy)


def _check_ddp(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    job = scenario.job
    if job.optimizer_offload or job.weight_offload:
        yield "offloading needs FSDP, which is zero 2 or 3"
    if strategy.cp > 1 and job.trainer in ON_ACCELERATE:
        yield "CP needs FSDP, which is zero 2 or 3"
    trains_all_in_bf16 = not job.lora_rank and job.precision == "bf16"
    if job.trainer == "axolotl" and trains_all_in_bf16 and job.master_weights == "fp32":
        yield "without FSDP axolotl keeps no fp32 master weights; give --master-weights none"


def _check_fsdp(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    job = scenario.job
    group = strategy.zero_group
    if job.sync_each_batch and micro_batches(scenario, strategy) > 1 and scenario.framework.is_before("5.0"):
        yield "before transformers 5 FSDP keeps whole gradients while they accumulate; give --no-sync-each-batch"
    if strategy.cp > 1 and job.packing and job.trainer in ON_ACCELERATE:
        yield "PyTorch's CP has only the causal mask, so it cannot keep packed samples apart"
    if strategy.cp > 1 and job.attention_kernel in ("flash3", "flash4") and job.trainer != "ms-swift":
        yield f"this CP does not run on {job.attention_kernel}"
    if job.trainer == "axolotl" and job.objective != "sft" and job.base_weights in ("nf4", "int8"):
        yield "axolotl's FSDP2 does not train on preference pairs over quantised weights"
    if group is None or group == strategy.dp * strategy.cp:
        return
    if group % strategy.cp or group == strategy.cp:
        yield f"zero_group {group} must be cp {strategy.cp} times two or more replicas"
    # These two have no setting for FSDP2's mesh. FSDP1's hybrid mode always shards over a node.
    if job.trainer in ("llama-factory", "ms-swift") and group != scenario.cluster.gpus_per_node:
        yield f"{TITLES[job.trainer]} shards over all GPUs or over a node"


RULES = Rules(
    check_dense=check_sequence_split,
    check_rest=_check_rest,
    check_job=check_liger,
    zeros=(0, 2, 3),
    cp_modes=("all_gather", "a2a", "ring"),
    modules=(),
    overlaps=("dp",),
    degrees=("cp",),
    recompute="all",
    finest_recompute="all",
)
