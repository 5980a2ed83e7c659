"""The estimate's arithmetic as plain data: by rank, by stage, by layer kind and by operator.

A layer's and an operator's figures are for one layer, one micro-batch and one device.
"""

from typing import Any, get_args

from simulator.cost.operators import Transfer
from simulator.cost.sharding import State, layer_state
from simulator.cost.table import LayerRun, durations
from simulator.cost.totals import Parameters
from simulator.errors import InputError
from simulator.spec.record import suggest
from simulator.spec.strategy import Module
from simulator.step.entries import Entry, entries
from simulator.step.estimate import Step, counted
from simulator.step.headroom import headroom
from simulator.step.memory import Peak, peaks, stage_workspace

Data = dict[str, Any]
_DYNAMIC = ("saved_bytes", "rebuilt_bytes", "temp_bytes")


class Explanation:
    """`stage` keeps one stage and its rank; `op` keeps one operator, and the layers that run it."""

    def __init__(self, step: Step, stage: int | None = None, op: str | None = None) -> None:
        count = len(step.stages)
        if stage is not None and not 0 <= stage < count:
            raise InputError(f"there is no stage {stage}; the plan has stages 0 to {count - 1}")
        self._step = step
        self._op = op
        self._stages = range(count) if stage is None else [stage]
        self._rank_of = {stage: rank for rank, own in enumerate(step.table.stages_by_rank) for stage in own}
        self._ranks = sorted({self._rank_of[stage] for stage in self._stages})
        self._peaks = peaks(step.table, step.stages)
        self._room = headroom(step.scenario, step.costing.grid, step.strategy.pp)
        runs = {run.key: run for stage in self._stages for run in step.stages[stage]}
        self._kinds = [(run, entries(step, run)) for run in runs.values()]
        if op is not None:
            known = {entry.priced.op.name for _, rows in self._kinds for entry in rows}
            if op not in known:
                place = "the model" if stage is None else f"stage {stage}"
                raise InputError(f"{place} has no operator {op!r}; {suggest(op, known)}")
            self._kinds = [(run, rows) for run, rows in self._kinds if any(map(self._wanted, rows))]

    def _wanted(self, entry: Entry) -> bool:
        return self._op in (None, entry.priced.op.name)

    def _named(self, run: LayerRun) -> Data:
        modules = self._step.modules(run)
        return {"kind": run.row.name, "recompute": ["full"] if modules is None else list(modules)}

    def _in_flight(self, stage: int) -> int:
        rank = self._rank_of[stage]
        return self._peaks[rank].held[self._step.table.stages_by_rank[rank].index(stage)]

    def _static(self, states: list[tuple[int, State]]) -> Data:
        scale = self._step.scenario.constants.memory_scale
        names = ("weight_bytes", "gradient_bytes", "optimizer_bytes")
        return {name: round(scale * sum(count * getattr(state, name) for count, state in states)) for name in names}

    def _static_of(self, runs: list[LayerRun]) -> Data:
        return self._static([(run.layers, self._step.layer(run).state) for run in runs])

    def memory(self) -> Data:
        return {
            "capacity_bytes": round(self._room.capacity_bytes),
            "ranks": [self._rank_memory(rank, self._peaks[rank]) for rank in self._ranks],
            "stages": list(map(self._stage_memory, self._stages)),
            "layer_kinds": [self._kind_memory(run, rows) for run, rows in self._kinds],
        }

    def _rank_memory(self, rank: int, peak: Peak) -> Data:
        step = self._step
        allocated = peak.allocated_bytes
        own = step.table.stages_by_rank[rank]
        static = self._static_of(step.rank_runs(rank))
        whole_static = peak.static_bytes + step.table.buffer_bytes
        needed = self._room.needed_bytes(allocated)
        sizes = {
            "buffer_bytes": whole_static - sum(static.values()),
            "static_bytes": whole_static,
            "saved_bytes": peak.saved_bytes,
            "workspace_bytes": allocated - whole_static - peak.saved_bytes,
            "dynamic_bytes": allocated - whole_static,
            "allocated_bytes": allocated,
            "fragmentation_bytes": needed - allocated - self._room.overhead_bytes,
            "runtime_bytes": self._room.overhead_bytes,
            "needed_bytes": needed,
            "margin_bytes": self._room.margin(allocated, has_head=len(step.stages) - 1 in own),
        }
        where = {"rank": rank, "stages": own, "peak_in": "backward" if any(peak.held) else "optimizer"}
        return where | static | {name: round(size) for name, size in sizes.items()}

    def _stage_memory(self, stage: int) -> Data:
        runs = self._step.stages[stage]
        workspace, where = stage_workspace(self._step.table, runs)
        return {
            "stage": stage,
            "rank": self._rank_of[stage],
            "layers": [self._named(run) | {"count": count} for run, count in counted(runs)],
            **self._static_of(runs),
            "saved_bytes": round(sum(run.layers * run.cost.saved_bytes for run in runs)),
            "in_flight": self._in_flight(stage),
            "workspace_bytes": round(workspace),
            "workspace_in": where.row.name if where else None,
        }

    def _kind_memory(self, run: LayerRun, rows: list[Entry]) -> Data:
        step = self._step
        costing = self._step.costing
        layer = self._step.layer(run)
        operators = []
        listed = Parameters()

        def static(counts: Parameters) -> Data:
            state = layer_state(step.scenario, costing.passes.network, costing.replicas, counts)
            return {"parameters": round(counts.stored), **self._static([(1, state)])}

        for entry in rows:
            op = entry.priced.op
            trained = min(op.trainable, op.parameters)  # it may train weights that it shares
            counts = Parameters.of(op.parameters, trained, routed=entry.routed, vocabulary=op.vocabulary_parameters)
            listed = Parameters.added([listed, counts])
            if self._wanted(entry):
                sizes = entry.kept_bytes, entry.rebuilt_bytes, entry.temp_bytes
                operators.append({"name": op.name} | static(counts) | dict(zip(_DYNAMIC, sizes, strict=True)))
        whole = static(layer.totals.parameters)
        own = static(listed)
        if self._op is None and whole["parameters"] != own["parameters"]:
            # A tied head gives up its own matrix, and MTP far from the first stage takes a copy of the embedding.
            shared = {name: whole[name] - own[name] for name in whole}
            operators.append({"name": "shared_embedding"} | shared | dict.fromkeys(_DYNAMIC, 0))
        return {
            **self._named(run),
            **whole,
            "saved_bytes": round(run.cost.saved_bytes),
            "workspace_bytes": round(run.cost.workspace_bytes),
            "host_bytes": round(run.cost.host_bytes),
            "operators": operators,
        }

    def compute(self) -> Data:
        step = self._step
        table = self._step.table
        count = len(self._step.stages)
        times = durations(table, step.stages)
        return {
            "step_time_s": step.timing.step_s,
            "pipeline_s": step.timing.pipeline_s,
            "tail_s": max(step.timing.tails_s),
            "overhead_s": table.step_s,
            "micro_batches": table.shape.micro_batches,
            "time_by_cause_s": step.time_by_cause(),
            "stages": [
                {
                    "stage": stage,
                    "rank": self._rank_of[stage],
                    **dict(zip(("forward_s", "backward_s", "weight_s"), times[stage::count], strict=True)),
                    "send_s": table.hops_s[stage] if stage < count - 1 else 0,
                    "tail_s": sum(run.layers * run.row.tail_s for run in step.stages[stage]),
                }
                for stage in self._stages
            ],
            "layer_kinds": [
                {
                    **self._named(run),
                    "forward_s": run.cost.forward_s,
                    "backward_s": run.cost.backward_s,
                    "time_by_cause_s": {name: s for name, s in step.pass_causes(run).items() if s > 1e-12},
                    "operators": [self._operator_time(entry) for entry in rows if self._wanted(entry)],
                }
                for run, rows in self._kinds
            ],
        }

    def _operator_time(self, entry: Entry) -> Data:
        scale = self._step.scenario.constants.time_scale
        op, kernel, forward, backward, launch_s, _ = entry.priced

        def transfer(direction: str, priced: Transfer) -> Data:
            collective = priced.collective
            size_bytes = round(collective.calls * collective.size_bytes)
            times = {"time_s": scale * priced.time_s, "exposed_s": scale * priced.exposed_s}
            return {
                "direction": direction,
                "kind": collective.kind,
                "group": collective.group,
                "bytes": size_bytes,
                **times,
            }

        return {
            "name": op.name,
            "kernel": op.kernel,
            "shape": list(op.shape),
            "flops": round(op.flops),
            "moved_bytes": round(op.moved_bytes),
            **{name: scale * time_s for name, time_s in kernel._asdict().items()},
            "recompute_s": scale * entry.rerun_s,
            "launch_s": scale * launch_s,
            "transfers": [*(transfer("forward", t) for t in forward), *(transfer("backward", t) for t in backward)],
        }

    def recompute(self) -> list[Data]:
        """Each switch alone against no recompute, which comes first. Switches that change nothing are left out."""
        plain = self._step.strategy.replace(recompute_layers=0, recompute_modules=())
        choices = {name: plain.replace(recompute_modules=(name,)) for name in get_args(Module)}
        base = Step(self._step.scenario, plain)
        result = []
        base_peak = self._peak_bytes(base)
        base_costs = self._costs(base)
        for name, strategy in {"none": plain, **choices, "full": plain.replace(recompute_layers="all")}.items():
            step = Step(self._step.scenario, strategy)
            layers = [
                {"kind": kind, "spared_bytes": round(base_costs[kind][0] - size), "added_s": s - base_costs[kind][1]}
                for kind, (size, s) in self._costs(step).items()
                if (size, s) != base_costs[kind]
            ]
            if layers or name == "none":
                peak = self._peak_bytes(step)
                step_s = step.timing.step_s
                totals = {"peak_bytes": peak, "spared_bytes": base_peak - peak, "step_time_s": step_s}
                result.append({"switch": name, **totals, "added_s": step_s - base.timing.step_s, "layer_kinds": layers})
        return result

    def _peak_bytes(self, step: Step) -> int:
        by_rank = peaks(step.table, step.stages)
        return round(max(by_rank[rank].allocated_bytes for rank in self._ranks))

    def _costs(self, step: Step) -> dict[str, tuple[float, float]]:
        costs = {run.row.name: run.cost for stage in self._stages for run in step.stages[stage]}
        return {kind: (c.saved_bytes + c.host_bytes, c.forward_s + c.backward_s) for kind, c in costs.items()}
