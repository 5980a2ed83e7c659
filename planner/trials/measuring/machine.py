"""The device that this process measures: a GPU if PyTorch sees one, and else the CPU."""

import os
import resource
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from simulator.spec import GIB

ROUNDS = 3
KIB = 1024


class Machine:
    def __init__(self) -> None:
        self.is_gpu: bool = torch.cuda.is_available()
        if self.is_gpu:
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
            properties = torch.cuda.get_device_properties(self.device)
            self.name: str = properties.name
            self.memory_gib: float = properties.total_memory / GIB
            self.compute_units: int = properties.multi_processor_count
            self.devices: int = torch.cuda.device_count()
            self.has_bf16: bool = torch.cuda.is_bf16_supported(including_emulation=False)
            self.dtype = torch.bfloat16 if self.has_bf16 else torch.float16
        else:
            self.device = torch.device("cpu")
            self.name = "cpu"
            self.memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
            self.compute_units = torch.get_num_threads()
            self.devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self.has_bf16 = True
            self.dtype = torch.float32  # most CPUs only emulate 16 bits

    def random(self, *shape: int, trained: bool = False) -> Any:
        """Not zeros: they draw less power, so a GPU would keep a clock that training never sees."""
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=trained)

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def batch_s(self, work: Callable[[], object], calls: int) -> float:
        """The time of one call, in a batch that is queued without waiting."""
        self.wait()
        start_s = time.perf_counter()
        for _ in range(calls):
            work()
        self.wait()
        return (time.perf_counter() - start_s) / calls

    def time_s(self, work: Callable[[], object], seconds: float) -> float:
        """The time of one call, from calls that fill about so many seconds."""
        self.batch_s(work, 1)  # which chooses and loads the kernels
        calls = max(1, round(seconds / ROUNDS / self.batch_s(work, 1)))
        return median(self.batch_s(work, calls) for _ in range(ROUNDS))

    def context_gib(self) -> float:
        """What the process holds besides tensors. On a GPU that includes whatever other processes hold."""
        if not self.is_gpu:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB / GIB
        square = self.random(64, 64)
        (square @ square).sum().item()  # the libraries load their kernels on first use
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return float(total_bytes - free_bytes - torch.cuda.memory_reserved()) / GIB
