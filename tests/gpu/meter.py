"""Reads a training loop's step time and memory, and on request its kernels and allocations."""

import gc
import json
import time
from collections import defaultdict
from statistics import median

import torch

GIB = 2**30
WARM_UP_STEPS = 2  # the first makes the optimizer's state, and the second is the first to run beside it
FEWEST_TIMED_STEPS = 3
SHORTEST_TIMED_S = 1.0
PLACES_KEPT = 6  # of an allocation's stack


class Enough(BaseException):
    """Ends the loop, past any framework's handlers and before it saves a model."""


class Meter:
    def __init__(self, details_file):
        self.details_file = details_file
        self.warm_up_steps = WARM_UP_STEPS
        self.has_started = False
        self.steps_s = []
        self.details = {}
        self.profiler = None

    def start(self):
        """What the set-up left in the cache is dropped: a real job loads its weights, and does not draw them here."""
        self.has_started = True
        self.details["start_up_peak_bytes"] = torch.cuda.max_memory_allocated()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if self.details_file:
            self.details["segments"] = torch.cuda.memory_snapshot()
            torch.cuda.memory._record_memory_history(context="alloc", stacks="python")
        self._restart_clock()

    def step_ended(self):
        torch.cuda.synchronize()
        if self.profiler:
            self._save_details()
            raise Enough
        self.steps_s.append(time.perf_counter() - self.started_s)
        if len(self.steps_s) == self.warm_up_steps and self.details_file:
            self._keep_allocations()
        timed_s = self.steps_s[self.warm_up_steps :]
        if len(timed_s) >= FEWEST_TIMED_STEPS and sum(timed_s) >= SHORTEST_TIMED_S:
            self._read_memory()
            if not self.details_file:
                raise Enough
            self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profiler.start()
        self._restart_clock()

    def result(self, has_peers):
        measured = {"oom": False}
        meta = {"outside_allocator_gib": round(self.outside_bytes / GIB, 3)}
        step_s = round(median(self.steps_s[self.warm_up_steps :]), 5)
        if has_peers:
            meta["own_work_s"] = step_s
        else:
            measured["step_time_s"] = step_s
        measured["peak_allocated_gib"] = round(self.allocated_bytes / GIB, 3)
        measured["peak_reserved_gib"] = round(self.reserved_bytes / GIB, 3)
        return {"measured": measured, "meta": meta}

    def _restart_clock(self):
        torch.cuda.synchronize()
        self.started_s = time.perf_counter()

    def _read_memory(self):
        self.allocated_bytes = torch.cuda.max_memory_allocated()
        self.reserved_bytes = torch.cuda.max_memory_reserved()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        self.outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()

    def _keep_allocations(self):
        def places(event):
            return [
                f"{frame['filename'].rpartition('/')[2]}:{frame['line']}"
                for frame in event.get("frames", [])[:PLACES_KEPT]
            ]

        events = torch.cuda.memory._snapshot()["device_traces"][0]
        torch.cuda.memory._record_memory_history(enabled=None)
        self.details["events"] = [
            (event["action"], event.get("addr"), event["size"], event["stream"], places(event)) for event in events
        ]
        self.details["peaks_bytes"] = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

    def _save_details(self):
        self.profiler.stop()
        kernels = defaultdict(lambda: {"calls": 0, "time_s": 0.0})
        for event in self.profiler.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                kernels[event.name()]["calls"] += 1
                kernels[event.name()]["time_s"] += event.duration_ns() / 1e9
        self.details_file.write_text(json.dumps(self.details | {"kernels": kernels, "steps_s": self.steps_s}))
