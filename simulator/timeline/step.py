"""A whole step: every stage's passes at their times, the transfers between stages, and the step's tail."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from simulator.cost.table import END_OPTION, LayerRun, Row, durations
from simulator.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHT
from simulator.step.estimate import Step
from simulator.step.graph import end_times, graph
from simulator.timeline.layer import LayerScripts
from simulator.timeline.script import DP_TRAFFIC, PassDraft, PassScript, Phase

PHASES: tuple[Phase, ...] = ("forward", "backward", "weight")  # by direction


class StagePass(NamedTuple):
    """One micro-batch's pass through one stage."""

    direction: int
    stage: int
    chunk: int
    micro_batch: int
    start_s: float
    end_s: float


class Hop(NamedTuple):
    """The result of `sent` on its way to another rank."""

    number: int
    sent: StagePass
    stage: int  # that receives it
    time_s: float


class Scene(NamedTuple):
    """A script at its place in a stage's pass."""

    offset_s: float
    layer: str  # empty for what belongs to no layer
    script: PassScript


class Outline(NamedTuple):
    """A stage's pass without its operators."""

    kept_bytes: int  # negative where it frees them
    workspace_bytes: int  # the most that it holds above what it starts with
    op: str  # that runs at that moment


class Timeline:
    """`micro_batches` replays fewer than the step has. Ranks are pipeline ranks."""

    def __init__(self, step: Step, micro_batches: int | None = None) -> None:
        self.step = step
        table = step.table
        self.shape = table.shape._replace(micro_batches=micro_batches or table.shape.micro_batches)
        self.owned = table.stages_by_rank
        self.rank_of = {stage: rank for rank, stages in enumerate(self.owned) for stage in stages}
        splits = SCHEDULES[self.shape.schedule].splits_backward
        self.directions = (FORWARD, BACKWARD, WEIGHT) if splits else (FORWARD, BACKWARD)
        self._durations_s = durations(table, step.stages)
        self._scripts: dict[tuple[Row, int], tuple[PassScript, ...]] = {}
        opening = {direction: PassDraft(PHASES[direction]) for direction in (FORWARD, BACKWARD)}
        for draft in opening.values():
            draft.wait("host", table.pass_s)
        self._openings = {direction: draft.finish() for direction, draft in opening.items()}
        self.scenes = [[self._scenes(d, stage) for stage in range(self.shape.stages)] for d in self.directions]

    def _layers(self, stage: int) -> Iterator[tuple[str, LayerRun]]:
        for run in self.step.stages[stage]:
            if run.option == END_OPTION:  # the embedding or the head
                yield run.row.name, run
            else:
                yield from ((f"layer {n} ({run.row.name})", run) for n in range(run.end - run.layers, run.end))

    def _scenes(self, direction: int, stage: int) -> list[Scene]:
        scripts = [("", self._openings[direction])] if direction in self._openings else []
        for name, run in list(self._layers(stage))[:: 1 if direction == FORWARD else -1]:
            if run.key not in self._scripts:
                self._scripts[run.key] = LayerScripts(self.step, run).scripts
            scripts.append((name, self._scripts[run.key][direction]))
        scenes = []
        offset_s = 0.0
        for name, script in scripts:
            if script.slices or script.changes:
                scenes.append(Scene(offset_s, name, script))
            offset_s += script.time_s
        return scenes

    @cached_property
    def outlines(self) -> list[list[Outline]]:
        """By direction and stage, as `scenes`."""
        return [[_outline(scenes) for scenes in by_stage] for by_stage in self.scenes]

    @cached_property
    def _replay(self) -> tuple[list[list[StagePass]], list[list[Hop]]]:
        nodes = graph(self.shape)
        stages = self.shape.stages
        hops_s = self.step.table.hops_s
        ends = end_times(nodes, self._durations_s, hops_s)
        works: list[list[StagePass]] = [[] for _ in self.owned]
        hops: list[list[Hop]] = [[] for _ in self.owned]
        done = [StagePass(FORWARD, 0, 0, 0, 0, 0)]
        for node in range(1, len(ends)):
            direction, stage = divmod(nodes.slot[node], stages)
            rank = self.rank_of[stage]
            source = done[nodes.source[node]]
            link = nodes.link[node]
            hop_s = hops_s[link] if link < len(hops_s) else 0
            start_s = max(ends[nodes.previous[node]], source.end_s + hop_s)
            done.append(
                StagePass(direction, stage, stage // self.shape.pp, nodes.micro_batch[node], start_s, ends[node])
            )
            if direction in self.directions:  # and not a pair's wait for its input
                works[rank].append(done[-1])
            if hop_s:
                if direction == BACKWARD and source.direction == FORWARD:  # a pair sent it, at the end of its forward
                    source = done[nodes.previous[nodes.source[node]]]._replace(end_s=source.end_s)
                hop = Hop(node, source, stage, hop_s)
                hops[rank].append(hop)
                hops[self.rank_of[source.stage]].append(hop)
        return works, hops

    def works(self, rank: int) -> list[StagePass]:
        return self._replay[0][rank]

    def hops(self, rank: int) -> list[Hop]:
        """Those that the rank sends or receives."""
        return self._replay[1][rank]

    @cached_property
    def pipeline_s(self) -> float:
        return max(works[-1].end_s for works in self._replay[0])

    @property
    def step_s(self) -> float:
        return self.pipeline_s + max(self.step.timing.tails_s) + self.step.table.step_s

    def static_bytes(self, rank: int) -> dict[str, int]:
        """What the rank holds throughout, by kind."""
        step = self.step
        scale = self.step.scenario.constants.memory_scale
        runs = step.rank_runs(rank)
        states = [(scale * run.layers, step.layer(run).state) for run in runs]
        sizes = {
            "weights": sum(copies * state.weight_bytes for copies, state in states),
            "gradients": sum(copies * state.gradient_bytes for copies, state in states),
            "optimizer": sum(copies * state.optimizer_bytes for copies, state in states),
        }
        whole = sum(run.layers * run.row.static_bytes for run in runs) + step.table.buffer_bytes
        return {kind: round(size) for kind, size in {**sizes, "buffers": whole - sum(sizes.values())}.items()}

    def around(self, rank: int) -> PassScript:
        """From the start of the step, all that lies outside the stages' passes: bubbles, sync and the optimizer."""
        step = self.step
        draft = PassDraft("forward")
        reduce_s, broadcast_s = self._hidden_sync(rank, draft)
        for work in self.works(rank):
            draft.phase = PHASES[work.direction]
            draft.wait("bubble", work.start_s - draft.now_s)
            draft.now_s = work.end_s
        draft.wait("bubble", self.pipeline_s - draft.now_s)
        tail = PassDraft("optimizer")
        runs = step.rank_runs(rank)
        update = round(sum(run.layers * run.row.update_bytes for run in runs))
        tail.beside(DP_TRAFFIC, "gradient_sync", reduce_s, group="dp", exposed_us=round(1e6 * reduce_s, 3))
        tail.wait("dp", reduce_s)
        tail.change(update, "temporary", 0, "optimizer")
        tail.compute("optimizer", step.timing.tails_s[rank] - reduce_s - broadcast_s, kernel="elementwise")
        tail.change(-update, "temporary", 0, "optimizer")
        tail.beside(DP_TRAFFIC, "weight_gather", broadcast_s, group="dp", exposed_us=round(1e6 * broadcast_s, 3))
        tail.wait("dp", broadcast_s)
        tail.wait("slowest rank", max(step.timing.tails_s) - tail.now_s)
        tail.wait("step overhead", step.table.step_s - step.table.loader_s)
        tail.wait("data loader", step.table.loader_s)
        pipeline = draft.finish()
        last = PassDraft("optimizer")
        last.now_s = self.pipeline_s
        last.append(tail)
        closing = last.finish()
        return PassScript(closing.time_s, pipeline.slices + closing.slices, closing.changes)

    def _hidden_sync(self, rank: int, draft: PassDraft) -> tuple[float, float]:
        """Draws the sync that compute hides, and returns the exposed time of gradients and of weights.

        Weights are gathered from the start of the step, and a layer's gradients leave after its last backward.
        """
        step = self.step
        costing = self.step.costing
        exposed_reduce_s = exposed_broadcast_s = 0.0
        last = {work.stage: work for work in self.works(rank)}
        for stage in self.owned[rank]:
            scenes = self.scenes[last[stage].direction][stage]
            ready_s = {name: last[stage].start_s + offset_s + script.time_s for offset_s, name, script in scenes}
            for name, run in self._layers(stage):
                layer = step.layer(run)
                gradients_alone = layer._replace(state=layer.state._replace(broadcast_s=0))
                reduce_s = costing.tail(gradients_alone, self.shape.vpp).sync_s
                broadcast_s = costing.tail(layer, self.shape.vpp).sync_s - reduce_s
                exposed_reduce_s += reduce_s
                exposed_broadcast_s += broadcast_s
                details = {"group": "dp", "layer": name, "exposed_us": 0}
                draft.phase = "forward"
                hidden_s = costing.passes.slowdown * layer.state.broadcast_s - broadcast_s
                draft.beside(DP_TRAFFIC, "weight_gather", hidden_s, 0, **details)
                draft.phase = "backward"
                hidden_s = costing.passes.slowdown * layer.state.reduce_s - reduce_s
                draft.beside(DP_TRAFFIC, "gradient_sync", hidden_s, ready_s.get(name, last[stage].end_s), **details)
        return exposed_reduce_s, exposed_broadcast_s


def _outline(scenes: list[Scene]) -> Outline:
    held = 0
    most = 0
    op = ""
    for scene in scenes:
        for change in scene.script.changes:
            held += change.size_bytes
            if held > most and change.holding != "saved":
                most = held
                op = change.op
    return Outline(held, most, op)
