"""Prices one operator: its kernel, its collectives, and the host's time to launch them."""

from typing import NamedTuple

from simulator.cost.grid import Grid
from simulator.cost.overlap import exposed_s, exposed_share
from simulator.hardware.kernels import Kernels, KernelTimes
from simulator.hardware.network import Network, Placement
from simulator.layers.op import Collective, Group, Op
from simulator.scenario import Scenario

STEP_GRAPH_SHARE = 0.02  # of the launches; one graph of the whole step leaves only the device's own gaps
# Without multicast, Transformer Engine's overlap falls back to copies between pairs of devices. Its maintainers say
# that this may be slower (its issue 966), and no timing is published. Assumed: it keeps this much of the gain.
UNICAST_OVERLAP_SHARE = 0.5


class Transfer(NamedTuple):
    collective: Collective
    time_s: float
    exposed_s: float  # what it adds to the operator's time


class PricedOp(NamedTuple):
    op: Op
    kernel: KernelTimes
    forward_comm: list[Transfer]
    backward_comm: list[Transfer]
    launch_s: float  # the host's time in the forward
    forward_s: float  # on the device: the kernel, and the traffic that it does not hide


class OperatorPricer:
    def __init__(self, scenario: Scenario, network: Network) -> None:
        self._constants = scenario.constants
        self._network = network
        self._kernels = Kernels(
            scenario.device, scenario.constants, scenario.framework, scenario.job, dropout=scenario.model.dropout
        )
        has_vendor_library = scenario.framework.attention_kernel == "vendor"
        library_share = 1 if has_vendor_library else scenario.constants.plain_launch_share
        self._dense_launches = library_share * launch_share(scenario, routed=False)
        self._routed_launches = library_share * launch_share(scenario, routed=True)
        self._dropout_launches = scenario.constants.dropout_launches if scenario.model.dropout else 0
        # A vendor's library launches a grouped matmul expert by expert. PyTorch's own is one kernel.
        self._launches_each_expert = has_vendor_library
        self._lacks_multicast = scenario.framework.userbuffers and not scenario.device.has_multicast

    def price(self, op: Op, grid: Grid, *, has_backward: bool, routed: bool = False) -> PricedOp:
        kernel = self._kernels.times(op)
        if not has_backward:
            kernel = KernelTimes(kernel.forward_s, backward_s=0)
        forward_s = kernel.forward_s
        forward = []
        backward = []
        if op.forward_comm or op.backward_comm:
            forward = self._transfers(op.forward_comm, grid, kernel.forward_s)
            backward = self._transfers(op.backward_comm, grid, kernel.backward_s + kernel.weight_s)
            forward_s += sum([transfer.exposed_s for transfer in forward])

        collectives_each_way = (len(forward) + len(backward)) / 2
        launches = op.launches + self._constants.collective_launch_factor * collectives_each_way
        if op.kernel == "attention":  # once a layer
            launches += self._dropout_launches
        if op.fp8:
            launches += self._constants.cast_launches
        launch_s = self._constants.launch_s * launches
        if op.kernel == "matmul" and self._launches_each_expert:
            *_, groups = op.shape
            launch_s += self._constants.expert_launch_s * (groups - 1)
        launch_s *= self._routed_launches if routed else self._dense_launches
        return PricedOp(op, kernel, forward, backward, launch_s, forward_s)

    def _transfers(self, collectives: tuple[Collective, ...], grid: Grid, kernel_s: float) -> list[Transfer]:
        transfers = []
        for collective in collectives:
            placement = self._place(collective.group, grid)
            time_s = collective.calls * self._network.transfer_s(collective, placement)
            waited_s = time_s
            if collective.overlapped:
                waited_s = exposed_s(time_s, kernel_s, self._exposed_share(collective.group, grid))
                kernel_s -= time_s - waited_s  # that much of the kernel cannot hide the next collective too
            transfers.append(Transfer(collective, time_s, waited_s))
        return transfers

    def _place(self, group: Group, grid: Grid) -> Placement:
        """Ranks are numbered with TP innermost and CP around it. For the experts it is ETP, and EP around it."""
        if group == "tp":
            return self._network.place(grid.dense.tp, stride=1)
        if group == "cp":
            return self._network.place(grid.dense.cp, stride=grid.dense.tp)
        if group == "etp":
            return self._network.place(grid.experts.etp, stride=1)
        return self._network.place(grid.experts.ep, stride=grid.experts.etp)

    def _exposed_share(self, group: Group, grid: Grid) -> float:
        if group == "cp":
            return exposed_share(self._constants.cp_exposed, overlapped=True)
        share = exposed_share(self._constants.tp_exposed, overlapped=True)
        if grid.dense.overlap_tp and self._lacks_multicast:
            return 1 - UNICAST_OVERLAP_SHARE * (1 - share)
        return share


def launch_share(scenario: Scenario, *, routed: bool) -> float:
    """The share of eager code's launches that the host still makes.

    A graph needs shapes that never change, and those of the routed experts follow the router. Only HybridEP, in one
    graph of the whole step, does without reading their token counts.
    """
    job = scenario.job
    holds_step = job.has_step_graph
    if holds_step and (not routed or job.moe_dispatcher == "hybridep"):
        return STEP_GRAPH_SHARE
    if job.cuda_graphs and not routed:
        return scenario.constants.graph_share
    if job.compile:
        return scenario.constants.compile_share
    return 1
