"""Flags that no plan sets, but that megatron-core 0.21 accepts only with some strategies."""

from collections.abc import Callable

from planner.frameworks.writing.target import Run


def _overlaps_interleaved_gathers(run: Run) -> bool:
    strategy = run.strategy
    return strategy.vpp > 1 and strategy.zero == 1 and strategy.overlap_dp


def _may_overlap_shared_experts(run: Run) -> bool:
    return not run.strategy.overlap_ep and "shared_experts" not in run.strategy.recompute_modules


def _may_distribute_activations(run: Run) -> bool:
    return run.strategy.tp > 1 and any(run.recomputed) and not run.sequence_parallel


NEEDS: dict[str, Callable[[Run], bool]] = {
    "--defer-embedding-wgrad-compute": lambda run: run.strategy.pp > 1,
    "--overlap-p2p-communication-warmup-flush": lambda run: run.strategy.vpp > 1,
    "--no-overlap-p2p-communication": lambda run: run.strategy.vpp == 1 or run.strategy.pp > 2,
    "--overlap-param-gather-with-optimizer-step": _overlaps_interleaved_gathers,
    "--moe-shared-expert-overlap": _may_overlap_shared_experts,
    "--delay-wgrad-compute": lambda run: run.strategy.overlap_ep,
    "--ep-overlap-early-attn-memory-release": lambda run: run.strategy.overlap_ep,
    "--overlap-dispatch-backward-with-experts-wgrad": lambda run: not run.strategy.overlap_ep,
    "--distribute-saved-activations": _may_distribute_activations,
    "--fsdp-manual-registration": lambda run: run.strategy.zero >= 2,
    "--check-weight-hash-across-dp-replicas-interval": lambda run: run.strategy.zero < 3,
}
