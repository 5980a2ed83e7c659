"""What work costs when it runs beside other work: traffic beside kernels, and the host beside the device.

Every formula here takes numbers or arrays. The estimate calls it for one layout, and the search's bounds for thousands
at once, so there is one copy of each. The bounds leave some work out, so each formula must keep to one rule:
more work, of any kind, never makes a pass or a step shorter.
"""

from simulator.arithmetic import Amount, larger

TINY_S = 1e-30  # stands in for no time at all, below a fraction bar


def exposed_share(fitted_share: float, *, overlapped: bool) -> float:
    """The share of some traffic that costs time however much compute there is to hide it behind."""
    if not overlapped:
        return 1.0
    return min(fitted_share, 1.0)


def exposed_s(traffic_s: Amount, compute_s: Amount, share: Amount) -> Amount:
    """What traffic adds to the compute that it runs beside.

    A `share` of it always costs time, as its kernels take compute units and memory bandwidth from the others.
    And whatever outlasts the compute has to be waited for.
    """
    return larger(share * traffic_s, traffic_s - compute_s)


def ep_hidden_share(traffic_s: Amount, cover_s: Amount, share: Amount, paired_share: Amount) -> Amount:
    """The share of a layer's expert traffic that EP overlap hides.

    One micro-batch's forward runs beside another's backward, so the times are of both directions together. Only
    `paired_share` of the passes have such a partner. `cover_s` is the time of the kernels that run beside an exchange.
    """
    hidden_s = traffic_s - exposed_s(traffic_s, cover_s, share)
    return paired_share * hidden_s / (traffic_s + TINY_S)


def with_launches_s(device_s: Amount, launches_s: Amount, sharpness: Amount) -> Amount:
    """The time of a pass whose kernels take `device_s` to run, and take the host `launches_s` to launch.

    The host runs ahead through long kernels and falls behind through short ones. So the pass takes somewhat more than
    the longer of the two, which is a soft maximum. A `sharpness` of 1 gives their sum, and a large one their maximum.
    """
    pass_s: Amount = (device_s**sharpness + launches_s**sharpness) ** (1 / sharpness)
    return pass_s


def fsdp_forward_wait_s(gather_s: Amount, forward_s: Amount, share: Amount) -> Amount:
    """A sharded layer's weights are gathered while the layer before it, which is like it, runs its forward."""
    return exposed_s(gather_s, forward_s, share)


def fsdp_backward_wait_s(gather_s: Amount, scatter_s: Amount, backward_s: Amount, share: Amount) -> Amount:
    """Its weights are gathered again and its gradients scattered, both behind a backward and its recompute."""
    return exposed_s(gather_s + scatter_s, backward_s, share)


def sync_wait_s(reduce_s: Amount, broadcast_s: Amount, forward_s: Amount, backward_s: Amount, share: Amount) -> Amount:
    """What a layer's once-a-step traffic adds to the step.

    Gradients are reduced behind the step's last backwards, and updated weights are sent behind the next step's first
    forwards. `forward_s` and `backward_s` are the layer's time in those.
    """
    return exposed_s(reduce_s, backward_s, share) + exposed_s(broadcast_s, forward_s, share)


def interleaved_wait_s(behind_one_s: Amount, behind_group_s: Amount, vpp: int) -> Amount:
    """The mean of `sync_wait_s` over a rank's chunks.

    One chunk finishes last, and hides its traffic behind a single micro-batch. Each of the others has a whole group
    of pp micro-batches of another chunk behind it.
    """
    return behind_one_s / vpp + behind_group_s * (1 - 1 / vpp)
