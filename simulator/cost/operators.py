"""Prices one operator: its kernel, its collectives, and the host's time to launch them."""

from typing import NamedTuple

from simulator.cost.grid import Grid
from simulator.cost.overlap import exposed_s, exposed_share
from simulator.hardware.kernels import Kernels, KernelTimes
from simulator.hardware.network import Network, Placement
from simulator.layers.op import Collective, Group, Op
from simulator.scenario import Scenario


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


class OperatorPricer:
    def __init__(self, scenario: Scenario, network: Network) -> None:
        self._constants = scenario.constants
        self._network = network
        self._kernels = Kernels(scenario.device, scenario.constants, scenario.framework, scenario.job)
        self._launch_share = _launch_share(scenario)

    def price(self, op: Op, grid: Grid, *, has_backward: bool) -> PricedOp:
        kernel = self._kernels.times(op)
        if not has_backward:
            kernel = KernelTimes(kernel.forward_s, backward_s=0)
        forward = self._transfers(op.forward_comm, grid, kernel.forward_s)
        backward = self._transfers(op.backward_comm, grid, kernel.backward_s + kernel.weight_s)

        collectives_each_way = (len(forward) + len(backward)) / 2
        launch_s = self._constants.launch_s * (op.launches + collectives_each_way)
        if op.kernel == "matmul":  # a grouped matmul is launched expert by expert
            *_, groups = op.shape
            launch_s += self._constants.expert_launch_s * (groups - 1)
        return PricedOp(op, kernel, forward, backward, launch_s * self._launch_share)

    def _transfers(self, collectives: tuple[Collective, ...], grid: Grid, kernel_s: float) -> list[Transfer]:
        transfers = []
        for collective in collectives:
            placement = self._place(collective.group, grid)
            once_s = self._network.collective_s(collective.kind, placement, collective.size_bytes, collective.copies)
            time_s = collective.calls * once_s
            waited_s = time_s
            if collective.overlapped:
                waited_s = exposed_s(time_s, kernel_s, self._exposed_share(collective.group))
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

    def _exposed_share(self, group: Group) -> float:
        fitted_share = self._constants.cp_exposed if group == "cp" else self._constants.tp_exposed
        return exposed_share(fitted_share, overlapped=True)


def _launch_share(scenario: Scenario) -> float:
    """The share of eager code's launches that the host still makes."""
    if scenario.job.cuda_graphs:
        return scenario.constants.graph_share
    if scenario.job.compile:
        return scenario.constants.compile_share
    return 1
