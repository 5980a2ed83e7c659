"""One micro-batch's passes through one layer, operator by operator."""

from collections.abc import Iterable
from typing import NamedTuple

from simulator.cost.passes import EP, HOST, IMBALANCE, PricedOp, Totals, Transfer, reruns_of, selective
from simulator.cost.table import Run, slot_times
from simulator.schedules import SCHEDULES
from simulator.step.estimate import Step
from simulator.timeline.script import EP_TRAFFIC, FSDP_TRAFFIC, HOST_TRAFFIC, TRAFFIC, Draft, Phase, Script


class Entry(NamedTuple):
    """An operator under its layer's recompute option. Bytes are scaled as the estimate's are."""

    priced: PricedOp
    routed: bool
    kept_bytes: int  # on the device, from the forward on
    rebuilt_bytes: int  # recomputed, or fetched from the host, when the layer's backward starts
    temp_bytes: int
    rerun_s: float  # its kernel and exposed traffic, as far as they run again


def entries(step: Step, run: Run) -> list[Entry]:
    """Shares out among a layer's operators what the estimate says that the layer keeps."""
    layer, modules, costing = step.layer(run), step.modules(run), step.costing
    scale, rows = step.scenario.constants.memory_scale, []
    for part in layer.kind.parts:
        for priced in costing.passes.priced_ops(part, costing.grid):
            op, forward_s = priced.op, priced.kernel.forward_s
            rerun_s, kept = forward_s + sum(transfer.exposed_s for transfer in priced.forward_comm), 0.0
            if modules is not None:
                reruns = reruns_of(op, rerun_s, forward_s)
                alone = layer.totals._replace(reruns=reruns, saved_bytes=op.saved_bytes, input_bytes=0)
                rerun_s, kept = selective(alone, modules)
            rows.append((priced, part.routed, 0 if run.cost.host_bytes else scale * kept, rerun_s * part.has_backward))
    # Beyond that a layer keeps its input, which is what its first operators would have saved.
    spare, result = run.cost.saved_bytes - sum(row[2] for row in rows), []
    for priced, routed, kept, rerun_s in rows:
        whole = scale * priced.op.saved_bytes
        more = max(-kept, min(spare, whole - kept))
        spare -= more
        held, temp = round(kept + more), round(scale * priced.op.temp_bytes)
        result.append(Entry(priced, routed, held, round(whole - kept - more), temp, rerun_s))
    return result


class LayerScripts:
    """`scripts` has the layer's forward, backward and weight-gradient work, each as long as the estimate says."""

    def __init__(self, step: Step, run: Run) -> None:
        self._step, self._run, self._entries = step, run, entries(step, run)
        self._totals: Totals = step.layer(run).totals
        self._scale = step.scenario.constants.time_scale
        self._splits = SCHEDULES[step.strategy.schedule].splits_backward
        bodies = self._forward(), self._backward(), self._weight()
        self.scripts = tuple(map(self._with_waits, bodies, slot_times(run.cost, step.table.shape)))

    def _forward(self) -> Draft:
        draft, times = Draft("forward"), self._totals.forward_s
        ep_share = _ep_share(times, (entry.priced.forward_comm for entry in self._entries))
        for index, entry in enumerate(self._entries):
            op, kernel, comm, _, _ = entry.priced
            self._operator(draft, entry, kernel.forward_s, comm, ep_share, 1)
            draft.change(entry.kept_bytes, "saved", index, op.name)
        self._settle(draft, times)
        return draft

    def _recompute(self) -> Draft:
        draft, whole = Draft("recompute"), self._step.modules(self._run) is None
        comms = (entry.priced.forward_comm for entry in self._entries)
        ep_share = _ep_share(self._totals.forward_s, comms) if whole else 1
        for index, entry in enumerate(self._entries):
            op, kernel, comm, _, _ = entry.priced
            if entry.rerun_s:
                kernel_s = entry.rerun_s - sum(transfer.exposed_s for transfer in comm)
                share = kernel_s / kernel.forward_s if kernel.forward_s else 0
                self._operator(draft, entry, kernel_s, comm, ep_share, share)
            draft.change(entry.rebuilt_bytes, "rebuilt", index, op.name)
        draft.wait("host", self._step.pass_causes(self._run)["recompute"] - draft.now_s)
        return draft

    def _backward(self) -> Draft:
        draft, times = Draft("backward"), self._totals.backward_s
        scale = self._step.scenario.constants.memory_scale
        # What the estimate's workspace holds beyond this layer's own tensors: the next layer's, on their way back.
        own = scale * (self._totals.saved_bytes + self._totals.workspace_bytes) - self._run.cost.saved_bytes
        ahead = max(0, round(self._run.cost.workspace_bytes - own))
        draft.change(ahead, "temporary", -1, "prefetch")
        draft.append(self._recompute())
        ep_share = _ep_share(times, (entry.priced.backward_comm for entry in self._entries))
        spent = 0  # saved bytes that a split backward is done with; gradients take their place until the weight work
        for index, entry in reversed(list(enumerate(self._entries))):
            op, kernel, _, comm, _ = entry.priced
            kernel_s, work = kernel.backward_s, 2 if op.kernel == "attention" else op.backward_factor
            if not self._splits:
                kernel_s, work = kernel_s + kernel.weight_s, work + _weight_work(entry.priced)
            temp = max(0, entry.temp_bytes - spent)
            draft.change(temp, "temporary", index, op.name)
            self._operator(draft, entry, kernel_s, comm, ep_share, work)
            draft.change(-temp, "temporary", index, op.name)
            draft.change(-entry.rebuilt_bytes, "rebuilt", index, op.name)
            if self._splits:
                spent += entry.kept_bytes
            else:
                draft.change(-entry.kept_bytes, "saved", index, op.name)
        draft.change(-ahead, "temporary", -1, "prefetch")
        self._settle(draft, times)
        return draft

    def _weight(self) -> Draft:
        draft = Draft("weight")
        for index, entry in reversed(list(enumerate(self._entries))) if self._splits else ():
            self._operator(draft, entry, entry.priced.kernel.weight_s, [], 1, _weight_work(entry.priced))
            draft.change(-entry.kept_bytes, "saved", index, entry.priced.op.name)
        return draft

    def _operator(
        self, draft: Draft, entry: Entry, kernel_s: float, transfers: list[Transfer], ep_share: float, work: float
    ) -> None:
        """`work` is this kernel's FLOPs and traffic against the operator's forward."""
        op, scale, after = entry.priced.op, self._scale, list[Transfer]()

        def send(transfer: Transfer, lane: str = TRAFFIC, share: float = 1) -> float:
            kind, group, size_bytes, _, calls, _ = transfer.collective
            time_s, exposed_s = scale * transfer.time_s, scale * share * transfer.exposed_s
            details = {"operator": op.name, "group": group, "bytes": round(calls * size_bytes), "calls": calls}
            draft.beside(lane, kind, time_s, 0, **details, exposed_us=round(1e6 * exposed_s, 3))
            return exposed_s

        def block(transfer: Transfer) -> None:
            group = transfer.collective.group
            hidden = group == "ep" and ep_share < 1
            draft.wait(_cause(group), send(transfer, EP_TRAFFIC, ep_share) if hidden else send(transfer))

        # A gather feeds the kernel and a reduction takes its result; tokens are sorted before they are sent.
        for transfer in transfers:
            kind, group, _, overlapped, _, _ = transfer.collective
            feeds = kind == "all_gather" and op.kernel != "elementwise"
            if not overlapped and not after and feeds:
                block(transfer)
            elif not overlapped:
                after.append(transfer)
        beside = [(each.collective.group, send(each)) for each in transfers if each.collective.overlapped]
        sizes = {"flops": round(work * op.flops), "bytes": round(work * op.moved_bytes)}
        shape = {"shape": op.shape} if op.shape else {}
        draft.compute(op.name, scale * kernel_s, kernel=op.kernel, **shape, **sizes, saved_bytes=entry.kept_bytes)
        for group, exposed_s in beside:
            draft.wait(_cause(group), exposed_s)
        for transfer in after:
            block(transfer)

    def _settle(self, draft: Draft, times: list[float]) -> None:
        draft.wait("host", self._scale * times[HOST])
        draft.wait("imbalance", self._scale * times[IMBALANCE])

    def _with_waits(self, body: Draft, time_s: float) -> Script:
        """What the pass takes beyond its operators goes to sharded weights or to offloading, and to stragglers."""
        step, phase = self._step, body.phase
        state, host_bytes, draft = step.layer(self._run).state, self._run.cost.host_bytes, Draft(phase)
        own_s = time_s / step.costing.straggling
        if phase != "weight" and body.now_s:
            gather_s, scatter_s = self._scale * state.gather_s, self._scale * state.scatter_s * (phase == "backward")
            draft.beside(FSDP_TRAFFIC, "all_gather", gather_s, 0, group="dp", bytes=round(state.gathered_bytes))
            draft.beside(
                FSDP_TRAFFIC, "reduce_scatter", scatter_s, own_s, group="dp", bytes=round(state.scattered_bytes)
            )
            copy_s = self._scale * host_bytes / (1e9 * step.scenario.device.host_gb_per_s)
            draft.beside(HOST_TRAFFIC, _COPIES[phase], copy_s, 0, group="host", bytes=round(host_bytes))
        draft.wait("offload" if "offload" in step.pass_causes(self._run) else "dp", own_s - body.now_s)
        draft.append(body)
        draft.wait("imbalance", time_s - draft.now_s)
        return draft.finish()


_COPIES: dict[Phase, str] = {"forward": "offload", "backward": "reload"}


def _cause(group: str) -> str:
    return "tp" if group == "etp" else group


def _weight_work(priced: PricedOp) -> int:
    """A whole weight's gradient is as much work as the forward. An adapter's is next to none."""
    return int(priced.kernel.weight_s > 0 and priced.op.trainable >= priced.op.parameters)


def _ep_share(times: list[float], comms: Iterable[list[Transfer]]) -> float:
    """How much of the operators' expert traffic is still exposed in the layer's pass."""
    whole_s = sum(transfer.exposed_s for comm in comms for transfer in comm if transfer.collective.group == "ep")
    return times[EP] / whole_s if times[EP] < whole_s * (1 - 1e-9) else 1
