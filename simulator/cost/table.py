"""The balancer's whole view of a layout: for each layer kind and recompute option, a time and some bytes."""

from collections.abc import Iterator
from typing import NamedTuple

from simulator.schedules import SCHEDULES, Shape, stages_by_rank
from simulator.spec import Strategy

END_OPTION = -1  # the embedding and the head have no choice, and take their row's last option


class Pass(NamedTuple):
    """One micro-batch through one layer, under one recompute option."""

    forward_s: float
    backward_s: float  # with recompute and the weights' gradients
    saved_bytes: float
    workspace_bytes: float = 0  # needed above the saved bytes while its backward runs
    weight_s: float = 0  # the part of `backward_s` that a schedule may put off
    host_bytes: float = 0  # saved in host memory


class Row(NamedTuple):
    """A layer kind. An option that it lacks is None."""

    name: str
    options: tuple[Pass | None, ...]
    static_bytes: float
    update_bytes: float = 0  # alive only during the optimizer step
    tail_s: float = 0  # gradient sync and the optimizer, once a step

    def under(self, option: int) -> Pass:
        chosen = self.options[option]
        assert chosen is not None
        return chosen


# For each stage, how many of its layers take each option. They are taken in that order; the last is the plain one.
Split = tuple[tuple[int, ...], ...]


class Table(NamedTuple):
    shape: Shape
    rows: tuple[Row, ...]
    layers: tuple[int, ...]  # the row of each layer, in model order
    first: Row  # rides on the first stage, with its plain option
    last: Row  # and on the last
    hops_s: tuple[float, ...]  # transfer after each stage but the last
    pass_s: float = 0  # added to each stage's forward and backward
    step_s: float = 0  # added to the step
    buffer_bytes: float = 0  # held by every rank
    loader_s: float = 0  # of `step_s`: the wait for the data loader

    @property
    def stages_by_rank(self) -> list[list[int]]:
        return stages_by_rank(self.shape.schedule, self.shape.pp, self.shape.vpp)


class LayerRun(NamedTuple):
    """Consecutive layers of one kind under one option."""

    row: Row
    option: int
    layers: int
    end: int  # the model's layers up to and including these
    cost: Pass  # the row's, under the option

    @property
    def key(self) -> tuple[Row, int]:
        """Equal for runs whose layers cost the same."""
        return self.row, self.option


def shape_of(strategy: Strategy, global_batch: int) -> Shape:
    micro_batches = global_batch // (strategy.dp * strategy.micro_batch)
    # With `overlap_ep` Megatron starts one more forward, but then runs each forward beside a backward, layer by layer.
    # So no more micro-batches are in flight than when the two take turns, which is how they are laid out here.
    is_interleaved = strategy.schedule == "interleaved" and strategy.pp > 1 and strategy.vpp > 1
    pairs_passes = strategy.overlap_ep and strategy.ep > 1 and is_interleaved
    return Shape(strategy.schedule, strategy.pp, strategy.vpp, micro_batches, pairs_passes=pairs_passes)


def split_of(strategy: Strategy) -> Split:
    """For a strategy whose layers are written out."""
    assert strategy.layers_per_stage is not None
    encoder_layers = strategy.encoder_layers_per_stage or (0,) * strategy.stages
    sizes = tuple(own + ahead for own, ahead in zip(strategy.layers_per_stage, encoder_layers, strict=True))
    recomputed = strategy.recomputed(sizes)
    return tuple((full, size - full) for size, full in zip(sizes, recomputed, strict=True))


def stage_runs(table: Table, split: Split) -> list[list[LayerRun]]:
    """What each stage holds, in model order."""
    stages = []
    start = 0
    for counts in split:
        runs: list[LayerRun] = []
        for option, count in enumerate(counts):
            if count:
                runs += _runs_of_one_kind(table, option, start, start + count)
                start += count
        stages.append(runs)
    stages[0].insert(0, LayerRun(table.first, END_OPTION, layers=1, end=0, cost=table.first.under(END_OPTION)))
    stages[-1].append(LayerRun(table.last, END_OPTION, layers=1, end=start, cost=table.last.under(END_OPTION)))
    return stages


def _runs_of_one_kind(table: Table, option: int, start: int, end: int) -> Iterator[LayerRun]:
    kinds = table.layers
    for index in range(start + 1, end + 1):
        if index == end or kinds[index] != kinds[start]:
            row = table.rows[kinds[start]]
            yield LayerRun(row, option, index - start, index, row.under(option))
            start = index


def slot_times(cost: Pass, shape: Shape) -> tuple[float, float, float]:
    """The pass's time in a forward, a backward and a weight-gradient slot of the schedule."""
    if SCHEDULES[shape.schedule].splits_backward:
        return cost.forward_s, cost.backward_s - cost.weight_s, cost.weight_s
    return cost.forward_s, cost.backward_s, 0


def durations(table: Table, stages: list[list[LayerRun]]) -> list[float]:
    """The time of each slot: every stage's forward, then every stage's backward, then its weight gradients."""
    count = len(stages)
    shape = table.shape
    times_s = [table.pass_s] * (2 * count) + [0.0] * count
    for stage, runs in enumerate(stages):
        for run in runs:
            forward_s, backward_s, weight_s = slot_times(run.cost, shape)
            layers = run.layers
            times_s[stage] += layers * forward_s
            times_s[count + stage] += layers * backward_s
            times_s[2 * count + stage] += layers * weight_s
    return times_s
