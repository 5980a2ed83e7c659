"""Times the matmuls and attention of a model's own layers, the memory, and the host's cost of launching kernels."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from planner.evidence.records import KernelKind, KernelTiming
from planner.inputs.loading import complete, gather
from planner.plan import Plan
from planner.scenarios import scenario_of
from planner.trials.measuring.machine import Machine
from simulator.cost.grid import Grid
from simulator.cost.passes import Passes
from simulator.hardware.kernels import Kernels, memory_rate
from simulator.layers.hook import Hook
from simulator.layers.op import Op
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.spec import GIB, Constants, Device, Job, Strategy
from simulator.step.estimate import Step

Work = Callable[[], object]
PROBE_S = 0.005  # a probe grows until one call takes this long
LARGEST_PROBE_WIDTH = 8192
LARGEST_COPY_BYTES = GIB
LONGEST_CALL_S = 0.1  # of a forward pass; on a slow device the sequence is shortened to stay below it
SHORTEST_SEQ_LEN = 64
MEMORY_SHARE = 1 / 16  # of the device, for one operator's inputs and output
MOST_SHAPES = {"matmul": 12, "grouped": 4, "attention": 2}
HEATING_SHARE = 0.25  # of the time: a GPU slows down once it is hot, or has reached its power limit
USUAL_EP = 8
# So small that a device waits for its host, whatever the device.
TINY_MODEL = {"hidden": 64, "ffn_hidden": 128, "heads": 2, "vocab": 64}
TINY_SEQ_LEN = 16
TINY_LAYERS = 4


class Peaks(NamedTuple):
    """What large, well-shaped kernels reach."""

    square_width: int  # of the two matrices that were multiplied
    square_s: float
    copy_bytes: int  # read and written by the copy that was timed
    copy_s: float

    @property
    def flops_per_s(self) -> float:
        return 2 * self.square_width**3 / self.square_s


class _Benchmark(NamedTuple):
    kind: KernelKind
    subject: str
    make: Callable[[], Work]  # allocates its tensors
    predict: Callable[[Device, Constants], float]


def probe(machine: Machine, seconds: float) -> Peaks:
    """Also heats the device, so that what is timed next runs at the clock that training sustains."""
    width = 256
    while machine.time_s(square := _square(machine, width), 0) < PROBE_S and width < LARGEST_PROBE_WIDTH:
        width *= 2
    square_s = machine.time_s(square, HEATING_SHARE * seconds)
    most_bytes = min(LARGEST_COPY_BYTES, MEMORY_SHARE * machine.memory_gib * GIB / 2)
    size_bytes = 2**24
    while machine.time_s(copy := _copy(machine, size_bytes), 0) < PROBE_S and 2 * size_bytes <= most_bytes:
        size_bytes *= 2
    return Peaks(width, square_s, 2 * size_bytes, machine.time_s(copy, 20 * PROBE_S))


def time_kernels(
    machine: Machine, plan: Plan, hook: Hook | None, peaks: Peaks, seconds: float, notes: list[str]
) -> list[KernelTiming]:
    def copy_s(device: Device, constants: Constants) -> float:
        return peaks.copy_bytes / memory_rate(device, constants)

    timings = [KernelTiming("memory", f"copy of {peaks.copy_bytes // 2**21:,} MiB", copy_s, peaks.copy_s)]
    benchmarks = [*_model_benchmarks(machine, plan, hook, peaks), _launch_benchmark(machine, plan)]
    share_s = (1 - HEATING_SHARE) * seconds / len(benchmarks)
    for kind, subject, make, predict in benchmarks:
        try:
            with warnings.catch_warnings(action="ignore"):  # each reason why a backend does not apply
                timings.append(KernelTiming(kind, subject, predict, machine.time_s(make(), share_s)))
        except RuntimeError as error:  # no such kernel for this device or shape, or no memory
            notes.append(f"{subject} was not timed: {str(error).splitlines()[0]}")
    return timings


def _model_benchmarks(machine: Machine, plan: Plan, hook: Hook | None, peaks: Peaks) -> Iterator[_Benchmark]:
    """In 16 bits, with all weights trained, whatever the job: the rates of the other cases follow from these."""
    precision = "bf16" if machine.has_bf16 else "fp16"
    job = Job.parse({"seq_len": plan.job.seq_len, "global_batch": 1, "precision": precision, "grad_dtype": "bf16"})
    scenario = scenario_of(plan.replace(job=job, model=plan.model.replace(frozen=False)), hook)
    most_flops = LONGEST_CALL_S * peaks.flops_per_s
    ops = _operators(scenario, plan.strategy)
    while scenario.job.seq_len >= 2 * SHORTEST_SEQ_LEN and any(
        op.flops > most_flops for op in ops if op.name != "head"
    ):
        scenario = replace(scenario, job=scenario.job.replace(seq_len=scenario.job.seq_len // 2))
        ops = _operators(scenario, plan.strategy)
    counts = dict.fromkeys(MOST_SHAPES, 0)
    for op in sorted(ops, key=lambda op: -op.flops):
        *_, groups = op.shape
        family = "grouped" if op.kernel == "matmul" and groups > 1 else op.kernel
        is_too_large = op.flops > most_flops or op.moved_bytes > MEMORY_SHARE * machine.memory_gib * GIB
        if is_too_large or counts[family] == MOST_SHAPES[family]:
            continue
        counts[family] += 1
        if op.kernel == "matmul":
            yield _matmul_benchmark(machine, scenario, op)
        else:
            yield from _attention_benchmarks(machine, scenario, op)


def _operators(scenario: Scenario, strategy: Strategy | None) -> list[Op]:
    """Each distinct matmul and attention: of the input's own strategy, or else of two usual ones."""
    model = scenario.model
    strategies = [strategy]
    if strategy is None:
        ep = math.gcd(model.moe.experts, USUAL_EP) if model.moe else 1
        strategies = [Strategy(ep=ep), Strategy(ep=ep, tp=math.gcd(model.kv_heads, 4))]
    passes = Passes(scenario)
    parts = [part for kind in (*passes.stack.kinds, passes.stack.last) for part in kind.parts]
    ops = {}
    for one in filter(None, strategies):
        shard = passes.shard(Grid.of(one.replace(cp=1)))
        for op in (op for part in parts for op in passes.stack.ops(part, shard)):
            if op.kernel in ("matmul", "attention") and op.flops:
                ops[op.kernel, op.shape] = op
    return list(ops.values())


def _both_passes_s(scenario: Scenario, op: Op, device: Device, constants: Constants) -> float:
    return sum(Kernels(device, constants, scenario.framework, scenario.job).times(op))


def _matmul_benchmark(machine: Machine, scenario: Scenario, op: Op) -> _Benchmark:
    rows, outputs, inputs, groups = (max(1, round(size)) for size in op.shape)
    weights = groups * inputs * outputs
    plain = op._replace(shape=(rows, outputs, inputs, groups), flops=2 * rows * weights, trainable=weights)
    predict = partial(_both_passes_s, scenario, plain)
    subject = f"{op.name}, {rows} x {inputs} x {outputs}"

    def dense() -> Work:
        tensors = (machine.random(rows, inputs, trained=True), machine.random(outputs, inputs, trained=True))
        return _with_backward(functional.linear, tensors)

    def grouped() -> Work:
        tokens = machine.random(groups * rows, inputs, trained=True)
        experts = machine.random(groups, outputs, inputs, trained=True)
        ends = rows * torch.arange(1, groups + 1, device=machine.device, dtype=torch.int32)
        try:
            return _with_backward(lambda x, w: torch._grouped_mm(x, w.mT, offs=ends), (tokens, experts))
        except (AttributeError, RuntimeError):  # older releases and devices; with equal groups it is the same work
            return _with_backward(lambda x, w: torch.bmm(x.view(groups, rows, inputs), w.mT), (tokens, experts))

    if groups > 1:
        return _Benchmark("grouped", f"{subject}, {groups} groups", grouped, predict)
    return _Benchmark("matmul", subject, dense, predict)


def _attention_benchmarks(machine: Machine, scenario: Scenario, op: Op) -> Iterator[_Benchmark]:
    """Plain causal attention with the operator's heads. PyTorch has FlashAttention-2, and cuDNN's kernel on NVIDIA."""
    _, _, heads, width = op.shape
    seq_len = scenario.job.seq_len
    # Two products of 2 x seq_len x seq_len x width each, of which the mask spares half.
    plain = Op("attention", "attention", flops=2 * seq_len**2 * heads * width, shape=(seq_len, seq_len, heads, width))

    def make(backend: Any) -> Work:
        def attend(*tensors: Any) -> Any:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*tensors, is_causal=True)

        return _with_backward(attend, tuple(machine.random(1, heads, seq_len, width, trained=True) for _ in "qkv"))

    backends: list[tuple[KernelKind, str, Any]] = [("flash2", "flash2", SDPBackend.FLASH_ATTENTION)]
    if machine.is_gpu and torch.version.cuda:
        backends.append(("vendor", "cudnn", SDPBackend.CUDNN_ATTENTION))
    for kind, name, backend in backends:
        framework = scenario.framework.replace(attention_kernel=kind)
        priced = replace(scenario, framework=framework, job=scenario.job.replace(attention_kernel=name))
        subject = f"{name} attention, {seq_len} tokens, {heads} heads of {width}"
        yield _Benchmark(kind, subject, partial(make, backend), partial(_both_passes_s, priced, plain))


def _launch_benchmark(machine: Machine, plan: Plan) -> _Benchmark:
    """Tiny layers of plain modules, against what the simulator charges for such layers under transformers."""
    settings = {"framework": "transformers", "device": plan.cluster.device, "seq_len": TINY_SEQ_LEN, "global_batch": 1}
    tiny = [
        complete(gather({"model": TINY_MODEL | {"layers": layers}}, settings | {"gpus": 1, "zero": 0}))
        for layers in (TINY_LAYERS, 2 * TINY_LAYERS)
    ]

    def predict(device: Device, constants: Constants) -> float:
        scenarios = [replace(scenario_of(one), device=device, constants=constants) for one in tiny]
        fewer_s, more_s = (Step(own, checked_strategy(own, tiny[0].chosen)).timing.step_s for own in scenarios)
        return more_s - fewer_s

    def make() -> Work:
        layers = torch.nn.Sequential(*(_PlainLayer() for _ in range(TINY_LAYERS))).to(machine.device, machine.dtype)
        hidden = machine.random(1, TINY_SEQ_LEN, TINY_MODEL["hidden"], trained=True)
        return lambda: layers(hidden).sum().backward()

    return _Benchmark("launch", f"launches of {TINY_LAYERS} tiny layers", make, predict)


class _PlainLayer(torch.nn.Module):  # type: ignore[misc]
    """A Llama layer with no fused operator but attention."""

    def __init__(self) -> None:
        super().__init__()
        hidden = TINY_MODEL["hidden"]
        inner = TINY_MODEL["ffn_hidden"]
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(hidden, hidden, bias=False) for _ in "qkv")
        self.out = torch.nn.Linear(hidden, hidden, bias=False)
        self.gate = torch.nn.Linear(hidden, inner, bias=False)
        self.up = torch.nn.Linear(hidden, inner, bias=False)
        self.down = torch.nn.Linear(inner, hidden, bias=False)
        self.scale = torch.nn.Parameter(torch.ones(hidden))

    def forward(self, hidden: Any) -> Any:
        normed = self._norm(hidden)
        query, key, value = (part(normed).unflatten(-1, (TINY_MODEL["heads"], -1)).transpose(1, 2) for part in self.qkv)
        mixed = functional.scaled_dot_product_attention(self._rotate(query), self._rotate(key), value, is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self._norm(hidden)
        return hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))

    def _norm(self, hidden: Any) -> Any:
        wide = hidden.float()
        return self.scale * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(hidden.dtype)

    @staticmethod
    def _rotate(heads: Any) -> Any:
        first, second = heads.chunk(2, dim=-1)
        return heads * math.cos(1) + torch.cat((-second, first), dim=-1) * math.sin(1)


def _with_backward(forward: Callable[..., Any], tensors: tuple[Any, ...]) -> Work:
    gradient = torch.randn_like(forward(*tensors))

    def work() -> object:
        return torch.autograd.grad(forward(*tensors), tensors, gradient)

    work()  # so that a backward kernel that is missing shows now
    return work


def _square(machine: Machine, width: int) -> Work:
    return partial(torch.mm, machine.random(width, width), machine.random(width, width))


def _copy(machine: Machine, size_bytes: int) -> Work:
    source = torch.ones(size_bytes, dtype=torch.uint8, device=machine.device)
    return partial(torch.empty_like(source).copy_, source)
