"""Environment variables that several targets set."""

from planner.frameworks.writing.target import Run

CUDA_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
NPU_ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"
# These are advice, and may hold other options of the user's, so a value that is already set stays.
KEPT_IF_SET = frozenset({CUDA_ALLOCATOR, NPU_ALLOCATOR, "NCCL_NVLS_ENABLE"})


def allocator(run: Run, *options: str) -> dict[str, str]:
    """Expandable segments, as upstream's own launchers set, unless the job turns them off."""
    if run.job.expandable_segments is not False:
        options = ("expandable_segments:True", *options)
    name = NPU_ALLOCATOR if run.scenario.device.generation == "ascend" else CUDA_ALLOCATOR
    return {name: ",".join(options)} if options else {}
