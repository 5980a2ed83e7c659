"""One micro-batch's passes through one layer, operator by operator."""

import math
from collections.abc import Iterable

from simulator.cost.operators import PricedOp, Transfer
from simulator.cost.recompute import PER_OP
from simulator.cost.table import LayerRun, slot_times
from simulator.cost.totals import Times, Totals
from simulator.hardware.host import host_copy_rate
from simulator.schedules import SCHEDULES
from simulator.step.entries import Entry, entries
from simulator.step.estimate import Step
from simulator.timeline.script import EP_TRAFFIC, FSDP_TRAFFIC, HOST_TRAFFIC, TRAFFIC, PassDraft, PassScript, Phase

ATTENTION_BACKWARD_FLOPS = 2  # against its forward's, as model FLOPs count it


class LayerScripts:
    """`scripts` has the layer's forward, backward and weight-gradient work, each as long as the estimate says."""

    def __init__(self, step: Step, run: LayerRun) -> None:
        self._step = step
        self._run = run
        self._entries = entries(step, run)
        self._totals: Totals = step.layer(run).totals
        self._scale = step.scenario.constants.time_scale
        self._splits = SCHEDULES[step.strategy.schedule].splits_backward
        bodies = self._forward(), self._backward(), self._weight()
        self.scripts = tuple(map(self._with_waits, bodies, slot_times(run.cost, step.table.shape)))

    def _forward(self) -> PassDraft:
        draft = PassDraft("forward")
        times = self._totals.forward
        ep_share = _ep_share(times, (entry.priced.forward_comm for entry in self._entries))
        for index, entry in enumerate(self._entries):
            op = entry.priced.op
            kernel = entry.priced.kernel
            comm = entry.priced.forward_comm
            self._operator(draft, entry, kernel.forward_s, comm, ep_share, 1)
            draft.change(entry.kept_bytes, "saved", index, op.name)
        self._add_layer_waits(draft, times)
        return draft

    def _recompute(self) -> PassDraft:
        draft = PassDraft("recompute")
        whole = self._step.modules(self._run) is None
        comms = (entry.priced.forward_comm for entry in self._entries)
        ep_share = _ep_share(self._totals.forward, comms) if whole else 1
        for index, entry in enumerate(self._entries):
            op = entry.priced.op
            kernel = entry.priced.kernel
            comm = entry.priced.forward_comm
            if op.per_op_keeps_traffic and PER_OP in (self._step.modules(self._run) or ()):
                comm = []
            if entry.rerun_s:
                kernel_s = entry.rerun_s - sum(transfer.exposed_s for transfer in comm)
                share = kernel_s / kernel.forward_s if kernel.forward_s else 0
                self._operator(draft, entry, kernel_s, comm, ep_share, share)
            draft.change(entry.rebuilt_bytes, "rebuilt", index, op.name)
        draft.wait("host", self._step.pass_causes(self._run)["recompute"] - draft.now_s)
        return draft

    def _backward(self) -> PassDraft:
        draft = PassDraft("backward")
        times = self._totals.backward
        scale = self._step.scenario.constants.memory_scale
        # What the estimate's workspace holds beyond this layer's own tensors: gathered weights, gradients and the like.
        own = scale * self._totals.workspace_bytes + sum(entry.rebuilt_bytes for entry in self._entries)
        ahead = max(0, round(self._run.cost.workspace_bytes - own))
        draft.change(ahead, "temporary", -1, "prefetch")
        draft.append(self._recompute())
        ep_share = _ep_share(times, (entry.priced.backward_comm for entry in self._entries))
        spent = 0  # saved bytes that a split backward is done with; gradients take their place until the weight work
        for index, entry in reversed(list(enumerate(self._entries))):
            op = entry.priced.op
            kernel = entry.priced.kernel
            comm = entry.priced.backward_comm
            kernel_s = kernel.backward_s
            work = ATTENTION_BACKWARD_FLOPS if op.kernel == "attention" else op.backward_factor
            if not self._splits:
                kernel_s = kernel_s + kernel.weight_s
                work = work + _weight_work(entry.priced)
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
        self._add_layer_waits(draft, times)
        return draft

    def _weight(self) -> PassDraft:
        draft = PassDraft("weight")
        for index, entry in reversed(list(enumerate(self._entries))) if self._splits else ():
            self._operator(draft, entry, entry.priced.kernel.weight_s, [], 1, _weight_work(entry.priced))
            draft.change(-entry.kept_bytes, "saved", index, entry.priced.op.name)
        return draft

    def _operator(
        self, draft: PassDraft, entry: Entry, kernel_s: float, transfers: list[Transfer], ep_share: float, work: float
    ) -> None:
        """`work` is this kernel's FLOPs and traffic against the operator's forward."""
        op = entry.priced.op
        scale = self._scale
        after = list[Transfer]()

        def send(transfer: Transfer, lane: str = TRAFFIC, share: float = 1) -> float:
            collective = transfer.collective
            time_s = scale * transfer.time_s
            exposed_s = scale * share * transfer.exposed_s
            details = {
                "operator": op.name,
                "group": collective.group,
                "bytes": round(collective.calls * collective.size_bytes),
                "calls": collective.calls,
            }
            draft.beside(lane, collective.kind, time_s, 0, **details, exposed_us=round(1e6 * exposed_s, 3))
            return exposed_s

        def block(transfer: Transfer) -> None:
            group = transfer.collective.group
            share = ep_share if group == "ep" else 1
            lane = EP_TRAFFIC if share < 1 else TRAFFIC
            draft.wait(_cause(group), send(transfer, lane, share))

        # A gather feeds the kernel and a reduction takes its result; tokens are sorted before they are sent.
        for transfer in transfers:
            overlapped = transfer.collective.overlapped
            feeds = transfer.collective.kind == "all_gather" and op.kernel != "elementwise"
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

    def _add_layer_waits(self, draft: PassDraft, times: Times) -> None:
        draft.wait("host", self._scale * times.host)
        draft.wait("imbalance", self._scale * times.imbalance)

    def _with_waits(self, body: PassDraft, time_s: float) -> PassScript:
        """What the pass takes beyond its operators goes to sharded weights or to offloading, and to stragglers."""
        step = self._step
        phase = body.phase
        state = step.layer(self._run).state
        host_bytes = self._run.cost.host_bytes
        draft = PassDraft(phase)
        own_s = time_s / step.costing.straggling
        if phase != "weight" and body.now_s:
            gather_s = self._scale * (state.regather_s if phase == "backward" else state.gather_s)
            scatter_s = self._scale * state.scatter_s if phase == "backward" else 0
            draft.beside(FSDP_TRAFFIC, "all_gather", gather_s, 0, group="dp", bytes=round(state.gathered_bytes))
            draft.beside(
                FSDP_TRAFFIC, "reduce_scatter", scatter_s, own_s, group="dp", bytes=round(state.scattered_bytes)
            )
            copy_s = self._scale * host_bytes / host_copy_rate(step.scenario.device, step.scenario.cluster)
            draft.beside(HOST_TRAFFIC, _COPIES[phase], copy_s, 0, group="host", bytes=round(host_bytes))
        draft.wait(step.cause_beyond_operators(self._run), own_s - body.now_s)
        draft.append(body)
        draft.wait("imbalance", time_s - draft.now_s)
        return draft.finish()


_COPIES: dict[Phase, str] = {"forward": "offload", "backward": "reload"}


def _cause(group: str) -> str:
    return "tp" if group == "etp" else group


def _weight_work(priced: PricedOp) -> int:
    """A whole weight's gradient is as much work as the forward. An adapter's is next to none."""
    return int(priced.kernel.weight_s > 0 and priced.op.trainable >= priced.op.parameters)


def _ep_share(times: Times, comms: Iterable[list[Transfer]]) -> float:
    """How much of the operators' expert traffic the layer waits for: less with overlap, more with uneven routing."""
    whole_s = sum(transfer.exposed_s for comm in comms for transfer in comm if transfer.collective.group == "ep")
    if not whole_s or math.isclose(times.ep, whole_s):
        return 1
    return times.ep / whole_s
