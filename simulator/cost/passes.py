"""Prices the operators of a layer kind, and adds them up to one micro-batch's pass through it."""

import math
from typing import NamedTuple

from simulator.hardware.kernels import Kernels, KernelTimes
from simulator.hardware.network import Network
from simulator.layers.op import Collective, Op
from simulator.layers.shard import WORD, Shard
from simulator.layers.stack import LayerKind, Part, Stack
from simulator.scenario import Scenario
from simulator.spec import Strategy

CAUSES = ("matmul", "attention", "elementwise", "tp", "cp", "ep", "host", "imbalance")
TP, CP, EP, HOST, IMBALANCE = range(3, 8)
_CAUSE_OF = {"matmul": 0, "measured": 0, "attention": 1, "scores": 1, "elementwise": 2, "permute": 2, "loss": 2}
_CAUSE_OF |= {"tp": TP, "etp": TP, "cp": CP, "ep": EP}


class Grid(NamedTuple):
    """The part of a strategy that a layer's operators depend on."""

    tp: int = 1
    cp: int = 1
    micro_batch: int = 1
    sequence_parallel: bool = False
    cp_mode: str = "ring"
    overlap_tp: bool = False
    ep: int = 1
    etp: int = 1
    overlap_ep: bool = False

    @classmethod
    def of(cls, s: Strategy) -> "Grid":
        split_sequence = s.sequence_parallel and s.tp > 1
        return cls(s.tp, s.cp, s.micro_batch, split_sequence, s.cp_mode, s.overlap_tp, s.ep, s.etp, s.overlap_ep)


class Transfer(NamedTuple):
    collective: Collective
    time_s: float
    exposed_s: float  # what it adds to the operator's time


class PricedOp(NamedTuple):
    op: Op
    kernel: KernelTimes
    forward_comm: list[Transfer]
    backward_comm: list[Transfer]
    launch_s: float  # the host's time in each direction


class Rerun(NamedTuple):
    """Time spent, or bytes spared, if any of `modules` is recomputed."""

    modules: tuple[str, ...]
    time_s: float
    spared_bytes: float


class Totals(NamedTuple):
    """A part, or a whole layer, before data parallelism."""

    forward_s: list[float]  # by cause
    backward_s: list[float]
    weight_s: float
    saved_bytes: float
    workspace_bytes: float
    input_bytes: float  # all that full recompute keeps
    parameters: list[float]  # dense ones and the trainable of them, then the same for routed experts
    reruns: list[Rerun]
    matrices: frozenset[tuple[int, int]]  # the shapes of its trained weights


class Passes:
    """One scenario's pricing. It remembers parts, since a search meets each in many layouts."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        job, constants, cluster = scenario.job, scenario.constants, scenario.cluster
        self.stack = Stack(scenario.model, job, scenario.hook)
        self.network = Network(cluster, scenario.device, constants)
        self._kernels = Kernels(scenario.device, constants, scenario.framework, job)
        self._launch_share = constants.graph_share if job.cuda_graphs else constants.compile_share if job.compile else 1
        # Every synchronous step waits for its slowest device, and a larger cluster has a slower one.
        self.straggling = 1 + constants.straggler_share * math.log2(max(1, cluster.gpus / 8))
        self.slowdown = self.straggling * constants.time_scale
        self._parts: dict[tuple[object, ...], Totals] = {}
        self._layers: dict[tuple[LayerKind, Grid], Totals] = {}

    def shard(self, grid: Grid) -> Shard:
        model, job = self.scenario.model, self.scenario.job
        tp, cp, micro_batch, split_sequence, cp_mode, overlap_tp, ep, etp, _ = grid
        split = (micro_batch, tp, cp, ep, etp, split_sequence, cp_mode, overlap_tp)
        return Shard(model, job, self.scenario.framework, job.seq_len, *split, True, model.frozen, job.lora_rank)

    def priced_ops(self, part: Part, grid: Grid) -> list[PricedOp]:
        constants, priced = self.scenario.constants, []
        for op in self.stack.ops(part, self.shard(grid)):
            kernel = self._kernels.times(op)
            if not part.has_backward:
                kernel = KernelTimes(kernel.forward_s, 0)
            forward = self._transfers(op.forward_comm, grid, kernel.forward_s)
            backward = self._transfers(op.backward_comm, grid, kernel.backward_s + kernel.weight_s)
            launch_s = constants.launch_s * (op.launches + (len(forward) + len(backward)) / 2)
            if op.kernel == "matmul":
                launch_s += constants.expert_launch_s * (op.shape[3] - 1)
            priced.append(PricedOp(op, kernel, forward, backward, launch_s * self._launch_share))
        return priced

    def _transfers(self, collectives: tuple[Collective, ...], grid: Grid, kernel_s: float) -> list[Transfer]:
        if not collectives:
            return []
        constants, transfers = self.scenario.constants, []
        groups = {"tp": (grid.tp, 1), "cp": (grid.cp, grid.tp), "ep": (grid.ep, grid.etp), "etp": (grid.etp, 1)}
        for collective in collectives:
            kind, group, size_bytes, overlapped, calls, copies = collective
            exposed_s = time_s = calls * self.network.collective_s(
                kind, self.network.place(*groups[group]), size_bytes, copies
            )
            if overlapped:
                exposed_s = exposed(time_s, kernel_s, constants.cp_exposed if group == "cp" else constants.tp_exposed)
                kernel_s -= time_s - exposed_s
            transfers.append(Transfer(collective, time_s, exposed_s))
        return transfers

    def part(self, part: Part, grid: Grid) -> Totals:
        if part.routed:
            tokens = grid.micro_batch * -(-self.scenario.job.seq_len // grid.cp)
            key: tuple[object, ...] = (-(-tokens // grid.tp) if grid.sequence_parallel else tokens, grid.ep, grid.etp)
        else:
            key = (part, grid[:6])
        if self.scenario.hook.name:  # a user's formula may read any of the grid
            key = (part, grid)
        if (totals := self._parts.get(key)) is None:
            totals = self._parts[key] = self._add_up(part, grid)
        return totals

    def _add_up(self, part: Part, grid: Grid) -> Totals:
        forward, backward = [0.0] * len(CAUSES), [0.0] * len(CAUSES)
        weight_s = saved = workspace = parameters = trainable = 0.0
        reruns, matrices = [], set()
        skew = self.skew(part, grid)
        for op, kernel, forward_comm, backward_comm, launch_s in self.priced_ops(part, grid):
            cause, rerun_s = _CAUSE_OF[op.kernel], kernel.forward_s
            forward[cause] += kernel.forward_s
            backward[cause] += kernel.backward_s + kernel.weight_s
            for transfer in forward_comm:
                forward[_CAUSE_OF[transfer.collective.group]] += transfer.exposed_s
                rerun_s += transfer.exposed_s
            for transfer in backward_comm:
                backward[_CAUSE_OF[transfer.collective.group]] += transfer.exposed_s
            forward[HOST] += launch_s
            backward[HOST] += launch_s * part.has_backward
            weight_s += kernel.weight_s
            saved += op.saved_bytes
            workspace = max(workspace - op.saved_bytes, op.temp_bytes)
            parameters += op.parameters
            trainable += min(op.trainable, op.parameters)  # an operator may train weights that it shares
            if op.kernel == "matmul" and op.trainable >= op.shape[1] * op.shape[2] and op.parameters:
                matrices.add((op.shape[1], op.shape[2]))
            if part.has_backward:
                reruns += reruns_of(op, max(rerun_s * (1 + skew), launch_s), kernel.forward_s)
        if skew:
            forward[IMBALANCE], backward[IMBALANCE] = skew * sum(forward[:HOST]), skew * sum(backward[:HOST])
        counts = [0, 0, parameters, trainable] if part.routed else [parameters, trainable, 0, 0]
        entry = self.stack.view(part, self.shard(grid)).hidden_bytes * part.has_backward
        return Totals(
            forward, backward, weight_s, saved, workspace, entry, counts, _merged(reruns), frozenset(matrices)
        )

    def skew(self, part: Part, grid: Grid) -> float:
        """Under real routing all wait for the rank with the most tokens. Many small experts are the least even."""
        moe = self.scenario.model.moe
        if not (part.routed and moe and self.scenario.job.moe_routing == "dropless"):
            return 0
        return self.scenario.constants.routing_imbalance * 2 * moe.experts / (moe.experts + 128) * (1 - 1 / grid.ep)

    def layer(self, kind: LayerKind, grid: Grid) -> Totals:
        """Here HOST is the time that the device waits for the host, where a part has the host's whole time."""
        if (totals := self._layers.get((kind, grid))) is None:
            totals = self._layers[kind, grid] = self._join([self.part(part, grid) for part in kind.parts], grid)
        return totals

    def _join(self, parts: list[Totals], grid: Grid) -> Totals:
        forward, backward, weights, saved, workspaces, inputs, counts, reruns, matrices = zip(*parts, strict=True)
        workspace = 0.0
        for part_saved, part_workspace in zip(saved, workspaces, strict=True):
            workspace = max(workspace - part_saved, part_workspace)
        return Totals(
            self._settle(list(map(sum, zip(*forward, strict=True))), grid),
            self._settle(list(map(sum, zip(*backward, strict=True))), grid),
            sum(weights),
            sum(saved),
            workspace,
            min(inputs[0], sum(saved)),
            list(map(sum, zip(*counts, strict=True))),
            [rerun for some in reruns for rerun in some],
            frozenset().union(*matrices),
        )

    def _settle(self, times: list[float], grid: Grid) -> list[float]:
        if grid.overlap_ep:
            times[EP] = exposed(times[EP], sum(times[:TP]), self.scenario.constants.ep_exposed)
        device_s = sum(times) - times[HOST]
        # The host runs ahead through long kernels and falls behind through short ones: a soft maximum.
        times[HOST] = (device_s**4 + times[HOST] ** 4) ** 0.25 - device_s
        return times


def exposed(traffic_s: float, compute_s: float, share: float) -> float:
    """What traffic costs when it runs beside compute: a share of it always, and all that outlasts the compute."""
    return max(min(share, 1) * traffic_s, traffic_s - compute_s)


def reruns_of(op: Op, rerun_s: float, kernel_s: float) -> list[Rerun]:
    reruns = [Rerun(op.rerun_by, rerun_s, 0), Rerun(op.dropped_by, 0, op.saved_bytes)]
    # torchtitan's policy keeps the outputs of attention and of every other matmul, and reruns all the rest.
    if op.kernel == "matmul":
        rows, outputs, _, groups = op.shape
        scattered = any(collective.kind == "reduce_scatter" for collective in op.forward_comm)
        kept = 0 if scattered else WORD * rows * outputs * groups / 2
        reruns.append(Rerun(("per_op",), rerun_s - kernel_s / 2, op.saved_bytes - kept))
    elif op.kernel != "attention":
        reruns.append(Rerun(("per_op",), rerun_s, op.saved_bytes))
    return reruns


def _merged(reruns: list[Rerun]) -> list[Rerun]:
    totals: dict[tuple[str, ...], list[float]] = {}
    for modules, time_s, spared in reruns:
        if modules:
            total = totals.setdefault(modules, [0, 0])
            total[0] += time_s
            total[1] += spared
    return [Rerun(modules, *total) for modules, total in totals.items()]


def selective(totals: Totals, modules: tuple[str, ...]) -> tuple[float, float]:
    """The time that recomputing `modules` adds to the backward, and the bytes that are then saved."""
    time_s = spared = 0.0
    for rerun in totals.reruns if modules else ():
        if rerun.modules == ("per_op",) if "per_op" in modules else any(name in modules for name in rerun.modules):
            time_s += rerun.time_s
            spared += rerun.spared_bytes
    saved = totals.saved_bytes - spared + totals.input_bytes * ("per_op" in modules)
    return time_s, min(totals.saved_bytes, max(saved, totals.input_bytes))
