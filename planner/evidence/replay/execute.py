"""Reissues a job's calls through torch.distributed, one process for each logged device."""

import os
import socket
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

from planner.evidence.replay.calls import PAIRED
from planner.evidence.replay.communicators import Communicator
from planner.evidence.replay.job import Issued, LoggedJob
from planner.evidence.replay.matching import Matching
from planner.evidence.replay.script import Benchmark, RankScript, benchmarks, runnable, script_for
from planner.evidence.replay.timings import SavedTiming, Timings
from simulator.arithmetic import round_up
from simulator.errors import InputError

ROUNDS, CALLS_A_ROUND = 3, 5  # after one round of warm-up
ALIGNMENT = 512  # bytes, as torch's allocator gives
_IN_PLACE = ("all_reduce", "broadcast", "reduce", *PAIRED)
# By NCCL's number. The data is all zeros, so a type that a backend lacks runs as another of its width.
_TYPES = (
    "int8",
    "uint8",
    "int32",
    "int32",
    "int64",
    "int64",
    "float16",
    "float32",
    "float64",
    "bfloat16",
    "uint8",
    "uint8",
)
_REDUCTIONS = ("SUM", "PRODUCT", "MAX", "MIN", "SUM", "SUM")  # averages and custom ones move the same bytes


def launched_rank() -> int:
    if not all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):
        raise InputError(
            "--execute runs under torchrun: torchrun --nproc-per-node N -m planner replay LOG --execute -o F"
        )
    return int(os.environ["RANK"])


def execute(job: LoggedJob) -> Timings:
    """Every process must call this with the same job. All return the same timings."""
    rank = launched_rank()
    world = int(os.environ["WORLD_SIZE"])
    if world != len(job.workers):
        raise InputError(f"the logs are of {len(job.workers)} devices, but torchrun started {world} processes")
    matching = Matching(job)
    script = script_for(job, matching, job.workers[rank])
    usable = runnable(job, matching)
    if not script.calls:
        raise InputError("no call in the logs is made by all the ranks of its communicator, so none can be executed")
    if left := sum(uses for _, uses in job.issued()) - script.calls:
        job.notes.append(f"{left:,} calls are left out: they stay on one device, or lack their counterparts")
    try:
        import torch
    except ImportError:
        raise InputError("--execute needs PyTorch: pip install 'parallel-planner[torch]'") from None
    try:
        return _Runner(torch, job, usable).run(script, benchmarks(job, matching))
    except RuntimeError as error:  # torch's errors, out of memory and a lost peer among them
        raise InputError(f"rank {rank} could not execute the calls: {error}") from None
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


class _Runner:
    def __init__(self, torch: Any, job: LoggedJob, usable: list[Communicator]) -> None:
        self._torch = torch
        self._dist = torch.distributed
        self._on_gpu = torch.cuda.is_available()
        self._device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if self._on_gpu else "cpu")
        if self._on_gpu:
            torch.cuda.set_device(self._device)
        self._dist.init_process_group("nccl" if self._on_gpu else "gloo")
        self._rank = self._dist.get_rank()
        self._globals = {own: [job.worker_of[member].number for member in own.members.values()] for own in usable}
        # Calls run one at a time, so communicators of the same devices can share a group and its buffers.
        shared = {ranks: self._dist.new_group(ranks) for ranks in dict.fromkeys(map(_sorted, self._globals.values()))}
        self._groups = {own: shared[_sorted(ranks)] for own, ranks in self._globals.items()}
        for ranks, group in shared.items():
            if self._rank in ranks:  # NCCL connects on first use, and needs every rank for that
                self._dist.all_reduce(torch.zeros(1, device=self._device), group=group)

    def run(self, script: RankScript, wanted: list[Benchmark]) -> Timings:
        own = [self._own_batch(benchmark) for benchmark in wanted]
        needs = [sum(map(_room, batch)) for batch in (*script.batches, *own)]
        self._memory = self._torch.zeros(max(needs, default=0), dtype=self._torch.uint8, device=self._device)
        actions = [self._prepare(batch) for batch in script.batches]
        replay_s = self._time_s(actions, script.order)
        times_s = []
        for batch in own:
            action = [self._prepare(batch)] if batch else []
            rounds = [self._time_s(action, [0] * CALLS_A_ROUND * len(action)) for _ in range(1 + ROUNDS)]
            times_s.append(median(rounds[1:]) / CALLS_A_ROUND)
        hosts: list[Any] = [None] * self._dist.get_world_size()
        self._dist.all_gather_object(hosts, socket.gethostname())
        timings = []
        for (kind, communicator, ranks, size_bytes), time_s in zip(wanted, times_s, strict=True):
            nodes = len({hosts[self._globals[communicator][rank]] for rank in ranks})
            timings.append(SavedTiming(kind=kind, ranks=len(ranks), nodes=nodes, size_bytes=size_bytes, time_s=time_s))
        return Timings(
            backend=self._dist.get_backend(),
            device=self._torch.cuda.get_device_name() if self._on_gpu else "cpu",
            world_size=len(hosts),
            calls=script.calls,
            replay_s=replay_s,
            collectives=tuple(timings),
        )

    def _own_batch(self, benchmark: Benchmark) -> tuple[Issued, ...]:
        ranks = self._globals[benchmark.communicator]
        return next((benchmark.batch(rank) for rank in benchmark.ranks if ranks[rank] == self._rank), ())

    def _time_s(self, actions: list[Callable[[], object]], order: Iterable[int]) -> float:
        """From a common start to the end on the slowest rank."""
        self._slowest(0)
        start_s = time.perf_counter()
        for index in order:
            actions[index]()
        if self._on_gpu:
            self._torch.cuda.synchronize()
        return self._slowest(time.perf_counter() - start_s)

    def _slowest(self, time_s: float) -> float:
        value = self._torch.tensor(time_s, dtype=self._torch.float64, device=self._device)
        self._dist.all_reduce(value, self._dist.ReduceOp.MAX)
        return float(value.item())

    def _tensors(self, issued: Issued, offset: int) -> list[Any]:
        """Its input and its output, as views of the one buffer."""
        sizes = issued.call.buffer_bytes(issued.communicator.size)
        starts = offset, offset + _aligned(sizes[0]) * (issued.call.kind not in _IN_PLACE)
        dtype = getattr(self._torch, _TYPES[issued.call.datatype])
        return [self._memory[start : start + size].view(dtype) for start, size in zip(starts, sizes, strict=True)]

    def _prepare(self, batch: tuple[Issued, ...]) -> Callable[[], object]:
        dist = self._dist
        (communicator, rank, call) = batch[0]
        group = self._groups[communicator]
        ranks = self._globals[communicator]
        if call.kind in PAIRED:
            posts = []
            offset = 0
            for issued in batch:
                post = dist.isend if issued.call.kind == "send" else dist.irecv
                posts.append(dist.P2POp(post, self._tensors(issued, offset)[0], ranks[issued.call.root], group))
                offset += _room(issued)
            return lambda: [request.wait() for request in dist.batch_isend_irecv(posts)]
        source, target = self._tensors(batch[0], 0)
        root = ranks[call.root]
        reduction = getattr(dist.ReduceOp, _REDUCTIONS[call.reduction])
        at_root = [call.elements] * communicator.size if rank == call.root else None
        order = sorted(range(communicator.size), key=ranks.__getitem__)  # torch numbers a group by global rank
        splits = [[counts[peer] for peer in order] if counts else None for counts in (call.received, call.sent)]
        # Newer releases of torch rename these two, and warn about the old names.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return {
            "all_reduce": lambda: dist.all_reduce(source, reduction, group),
            "all_gather": lambda: gather(target, source, group),
            "reduce_scatter": lambda: scatter(target, source, reduction, group),
            "all_to_all": lambda: dist.all_to_all_single(target, source, *splits, group=group),
            "broadcast": lambda: dist.broadcast(source, root, group),
            "reduce": lambda: dist.reduce(source, root, reduction, group),
            "gather": lambda: dist.gather(source, at_root and list(target.split(at_root)), root, group),
            "scatter": lambda: dist.scatter(target, at_root and list(source.split(at_root)), root, group),
        }[call.kind.removesuffix("_v")]


def _sorted(ranks: list[int]) -> tuple[int, ...]:
    return tuple(sorted(ranks))


def _aligned(size_bytes: int) -> int:
    return round_up(size_bytes, ALIGNMENT)


def _room(issued: Issued) -> int:
    sizes = issued.call.buffer_bytes(issued.communicator.size)
    return sum(map(_aligned, sizes[:1] if issued.call.kind in _IN_PLACE else sizes))
