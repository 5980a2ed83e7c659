"""Logs of runs that did not train, or that failed for a cause other than their plan.

The lines are put together from the format strings of Megatron-LM, torchtitan, transformers and DeepSpeed, and from
those in the binaries of PyTorch, torch_npu and NCCL.
"""

import pytest

from planner.evidence.out_of_memory import MemoryErrors
from planner.evidence.sources import read_evidence
from planner.inputs.loading import gather
from simulator.errors import InputError

TRAINED = "lm loss: 1.1E+01 | loss scale: 1.0 | grad norm: 2.100 | number of skipped iterations:   0 |"
SKIPPED = "loss scale: 65536.0 | number of skipped iterations:   1 | number of nan iterations:   0 |"
NOT_FINITE = [
    "loss scale: 1.0 | grad norm: nan | number of skipped iterations:   0 | number of nan iterations:   0 |",
    "loss scale: 1.0 | grad norm: 0.000 | number of skipped iterations:   0 | number of nan iterations:   0 |",
    "loss scale: 1.0 | number of skipped iterations:   1 | number of nan iterations:   1 |",
    TRAINED.replace("1.1E+01", "INF"),
    TRAINED.replace("1.1E+01", "nan"),
]


def megatron(*steps):
    """A step that did not train takes half the time."""
    return "".join(
        f" iteration {number}/ 99 | elapsed time per iteration (ms): {2000 if step == TRAINED else 1000}.0 | {step}\n"
        for number, step in enumerate(steps, 1)
    )


def torchtitan(*steps):
    return "".join(
        f"step: {number:2}  loss: {loss:8.5f}  grad_norm: {norm:7.4f}  memory:  3.00GiB(4%)  tps: 512  tflops: 1\n"
        for number, (loss, norm) in enumerate(steps, 1)
    )


def trainer(*steps):
    """Each step is its seconds, its loss, its gradients' norm, and any lines before them."""
    average, lines = 0, []
    for number, (time_s, loss, norm, *before) in enumerate(steps, 1):
        average = 0.3 * time_s + 0.7 * average
        bar = f" 10%|#   | {number}/80 [01:00<09:00, {average / (1 - 0.7**number):5.2f}s/it]"
        lines += [*before, bar, *[str({"loss": loss, "grad_norm": norm})] * 2]  # as from two nodes
    return "\n".join(lines) + "\n"


def allocator_error(free="12.00 MiB", processes="", allocated="1.60 GiB", wanted="112.00 MiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted}. GPU 3 has a total capacity of "
        f"79.11 GiB of which {free} is free. {processes}Of the allocated memory {allocated} is allocated by PyTorch, "
        "and 20.00 MiB is reserved by PyTorch but unallocated.\n"
    )


def listed(*gib, own=None):
    others = "".join(f"Process {pid} has {size:.2f} GiB memory in use. " for pid, size in enumerate(gib, 40))
    return others + (f"Including non-PyTorch memory, this process has {own:.2f} GiB memory in use. " if own else "")


def older_error(kind, pool_gib):
    return (
        f"RuntimeError: {kind} out of memory. Tried to allocate 2.00 GiB ({kind} 0; 60.97 GiB total capacity; "
        f"{pool_gib - 1} GiB already allocated; 9.00 MiB free; {pool_gib} GiB reserved in total by PyTorch)\n"
    )


BUSY = allocator_error(processes=listed(76.9, own=2.19))
FULL = allocator_error(processes=listed(own=79.09), allocated="74.00 GiB")


@pytest.fixture
def measured(synthetic):
    def read(text):
        (run,) = read_evidence(synthetic.write("out", text), gather([str(synthetic.plan())], {})).runs
        return run.measured

    return read


@pytest.mark.parametrize(
    "text",
    [
        *(megatron(*[TRAINED] * 6, step, step) for step in NOT_FINITE),
        torchtitan(*[(7, 1)] * 6, (float("nan"), float("nan"))),
        torchtitan(*[(-1, 1)] * 6, (-1, float("inf"))),  # a pipeline's first stage has no loss
        trainer(*[(2, "0", "nan")] * 7),
        trainer(*[(2, 1.5, 1.0)] * 6, (2, 0.0, float("nan"))),
        trainer(*[(2, "nan", "1")] * 7),
    ],
)
def test_a_run_that_diverged_is_no_evidence(measured, text):
    with pytest.raises(InputError, match=r"not finite at step [37]"):
        measured(text)


@pytest.mark.parametrize(
    ("skipped", "trained", "log"),
    [
        (SKIPPED, TRAINED, megatron),
        ((1, "1.5", "inf"), (2, "1.5", "3"), trainer),
        ((1, 1.5, 0.0, "[deepspeed] OVERFLOW! Rank 0 Skipping step."), (2, 1.5, 3.0), trainer),
    ],
)
def test_fp16_is_timed_on_the_steps_that_it_did_not_skip(measured, skipped, trained, log):
    assert measured(log(*[skipped] * 9, *[trained] * 3, skipped))["step_time_s"] == pytest.approx(2, rel=0.02)
    with pytest.raises(InputError, match="no optimizer step"):
        measured(log(*[skipped] * 12))


def test_odd_but_healthy_losses_count(measured):
    negative = "loss scale: 1.0 | grad norm: 0.310 |"  # which Megatron does not print either
    assert measured(megatron(*[negative] * 5))["step_time_s"] == 1
    assert measured(megatron(*[TRAINED] * 4, NOT_FINITE[2], TRAINED))["step_time_s"] == 2
    assert measured(trainer(*[(2, "0", "0.4")] * 6))["step_time_s"] == pytest.approx(2, rel=0.02)


def test_memory_before_the_first_optimizer_step_is_left_out(measured):
    memory = "".join(
        f"[Rank {rank}] (after 2 iterations) memory (MB) | allocated: 1.0 | max allocated: 1024.0 | reserved: 2048.0"
        " | max reserved: 2048.0\n"
        for rank in (0, 1)
    )
    assert measured(megatron(SKIPPED, *[TRAINED] * 3) + memory)["peak_allocated_gib"] == 1
    assert "peak_allocated_gib" not in measured(megatron(SKIPPED, SKIPPED, TRAINED, TRAINED) + memory)


NCCL_CALLOC = "alloc.h:1 NCCL WARN Failed to CUDA calloc 10485760 bytes\n"
NCCL_FAILURE = "alloc.h:1 NCCL WARN Cuda failure 2 'out of memory'\n"
CAUSES = {
    "plan": [
        FULL,
        allocator_error(processes=listed(79.09), allocated="70.00 GiB"),  # itself, in a container
        allocator_error(processes=listed(*[1.3] * 7, own=69.99), allocated="66.00 GiB"),  # its fellows' contexts
        allocator_error(allocated="66.00 GiB"),  # ROCm lists no process
        allocator_error("57.00 GiB", listed(20, own=2.1), wanted="128.00 GiB"),  # too much for any device
        BUSY + FULL,
        older_error("NPU", 58),
        NCCL_CALLOC,
        NCCL_FAILURE,
        "Failed to CUDA calloc async 608 bytes",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: CUDA driver error: out of memory",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: HIP error: out of memory",
        "EL0004: Failed to allocate memory.",
    ],
    "another process": [
        BUSY,
        BUSY + NCCL_FAILURE + "torch.OutOfMemoryError\n",
        allocator_error(processes=listed(76.9, 2.19)),
        allocator_error(processes=listed(own=2.19)),  # a container hides the other
        allocator_error(processes=listed(30, own=49.09), allocated="46.00 GiB"),
        allocator_error().replace("CUDA", "HIP"),
        older_error("CUDA", 3),
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    ],
    "host": [
        NCCL_FAILURE + "NCCL WARN Failed to CUDA host alloc 4096 bytes",
        "RuntimeError: Caught RuntimeError in pin memory thread for device 0.\nRuntimeError: CUDA error: out of memory",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=123.0.",
        "Memory cgroup out of memory: Killed process 77 (python)",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
        "MemoryError",
    ],
    None: [
        "RuntimeError: CUDA error: an illegal memory access was encountered\n" + NCCL_CALLOC,
        "OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8.",
    ],
}


@pytest.mark.parametrize(("cause", "text"), [(cause, text) for cause, texts in CAUSES.items() for text in texts])
def test_whose_memory_ran_out(cause, text):
    errors = MemoryErrors()
    for line in text.splitlines():
        errors.feed(line)
    found = {"plan": errors.ran_out, "another process": errors.device_in_use, "host": errors.host_ran_out}
    assert [name for name, is_it in found.items() if is_it] == [cause] * bool(cause)


@pytest.mark.parametrize("steps", ["", megatron(TRAINED), torchtitan((7, 1)), trainer((2, 1.5, 1.0))])
def test_every_reader_tells_them_apart(measured, steps):
    assert measured(steps + NCCL_CALLOC)["oom"]
    with pytest.raises(InputError, match=r"other processes held 76\.9 of its 79\.1 GiB"):
        measured(steps + BUSY)
    with pytest.raises(InputError, match="the host, not the device"):
        measured(steps + CAUSES["host"][0])


def test_calibrate_goes_on_without_a_spoilt_log(cli, synthetic, tmp_path):
    good = synthetic.write("good.log", megatron(*[TRAINED] * 4))
    spoilt = synthetic.write("busy.log", BUSY), synthetic.write("nan.log", megatron(*NOT_FINITE))
    flags = ("--plan", synthetic.plan(), "-o", tmp_path / "c.yaml", "--json")
    done = cli("calibrate", *spoilt, good, *flags)
    assert done.json()["calibration"] == cli("calibrate", good, *flags).json()["calibration"]
    assert "busy.log: the device was in use" in done.err and "nan.log: its loss" in done.err
    assert cli("calibrate", *spoilt, *flags).status == 2
