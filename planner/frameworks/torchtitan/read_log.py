"""What torchtitan prints: its set-up, and the throughput and memory of each step."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from planner.evidence.drivers import shipped_device
from planner.evidence.out_of_memory import MemoryErrors
from planner.evidence.records import Evidence
from planner.evidence.runs import after_warm_up, run_plan, with_measured
from planner.evidence.step_health import NOT_FINITE, check_trained
from planner.inputs.reading import Reading
from planner.plan import Plan
from simulator.arithmetic import round_up
from simulator.errors import InputError
from simulator.layers.counts import stored_parameters
from simulator.spec import GIB

_STEP = re.compile(
    r"(?<!validate )step:\s*(\d[\d,]{0,14})\s+loss:.{0,200}?memory:\s*(\d{1,6}(?:\.\d+)?)GiB"
    r".{0,40}?[tw]ps:\s*(\d[\d,]{0,14})\s+[a-z]"
)
_BAD_STEP = re.compile(rf"(?<!validate )step:\s*(\d[\d,]{{0,14}})\s+loss:\s*(?:\S+\s+grad_norm:\s*)?{NOT_FINITE}")
_OLD_MESH = re.compile(r"device mesh with [\[(]([^\])]{0,200})[\])], [\[(]([\d, ]{0,100})[\])]")
_PAIR = re.compile(r'\b(\w{1,40})"?(?:=|: )([^,\s)]{1,40})')
_CAPACITY = re.compile(r"capacity: (.{1,100}?) with (\d{1,6}(?:\.\d+)?)GiB")
_SIZES = {
    "local_batch": re.compile(r"local batch size (\d{1,12}),"),
    "global_batch": re.compile(r"global batch size (\d{1,12}),"),
    "seq_len": re.compile(r"(?:sequence|maximum context) length (\d{1,12}),"),
    "step_tokens": re.compile(r"\b(\d{1,15}) tokens per train step"),
    "rank_tokens": re.compile(r"\b(\d{1,15}) tokens per DP rank"),
}
_PIPELINE = re.compile(r"pipeline schedule (\w+) with (\d{1,9}) microbatches and (\d{1,9}) stages")
_SCHEDULES = {"1f1b": "1f1b", "interleaved1f1b": "interleaved", "gpipe": "gpipe", "zbvzerobubble": "zbv"}
_SCHEDULES |= {"dualpipev": "dualpipev"}
# What a set-up line implies: the section, the key and its value.
_SIGNS: dict[str, tuple[str, str, Any]] = {
    "Applied full activation": ("strategy", "recompute_layers", "all"),
    "Applied FullActivationRematConfig": ("strategy", "recompute_layers", "all"),
    "Applied DDP": ("strategy", "zero", 0),
    "Async TP": ("strategy", "overlap_tp", True),
    "Compiling each": ("job", "compile", True),
    "Applied CPU Offloading": ("job", "optimizer_offload", True),
    "Float8 training active": ("job", "precision", "fp8"),
    "Float8 tensorwise": ("job", "precision", "fp8"),
    "Converted Linear layers to MXFP8Linear": ("job", "precision", "fp8"),
    "Swapped to Float8Linear": ("job", "precision", "fp8"),
}
_PARTIAL_RECOMPUTE = ("Applied selective activation", "Applied DefaultActivationRematConfig", "Applied ActivationRemat")
_SETUP = re.compile("|".join([*_SIGNS, *_PARTIAL_RECOMPUTE, "Training starts"]))
# From 0.4 on, a policy lists the regions of a layer that it saves, and those of them that it recomputes after all.
_REMAT_POLICY = re.compile(r"Applied \w+ to \d+ transformer blocks\. Save patterns: (.*), recompute patterns: (.*)")
_LLAMA_KEYS = ("dim", "n_layers", "n_heads", "vocab_size", "multiple_of")
MOST_MODEL_LINES = 200


@dataclass
class _LoggedRun:
    mesh: dict[str, int] = field(default_factory=dict)
    model: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    signs: set[str] = field(default_factory=set)
    pipeline: tuple[str, int, int] | None = None  # schedule, micro-batches, stages
    parameters: int | None = None
    device: str | None = None
    tokens_per_s: dict[int, int] = field(default_factory=dict)  # of one device, by step
    reserved_gib: float = 0
    step_lines: int = 0
    bad_steps: set[int] = field(default_factory=set)  # whose loss or gradients are not finite on some rank
    memory_errors: MemoryErrors = field(default_factory=MemoryErrors)
    saves_no_region: bool = False  # whatever its class, such a policy recomputes whole layers


class TorchtitanLog:
    def __init__(self, path: Path, context: Reading) -> None:
        self._path = path
        self._context = context
        self._runs = [_LoggedRun()]
        self._model_lines = 0
        self._skipped = 0

    @property
    def found(self) -> bool:
        return any(run.mesh or run.tokens_per_s for run in self._runs)

    def feed(self, line: str) -> None:
        run = self._runs[-1]
        run.memory_errors.feed(line)
        if "step:" in line and "loss:" in line and "validate step:" not in line:
            steps = _STEP.findall(line)
            self._skipped += not steps
            run.bad_steps.update(map(_whole, _BAD_STEP.findall(line)))
            for step, reserved, rate in steps:
                run.tokens_per_s.setdefault(_whole(step), _whole(rate))
                run.reserved_gib = max(run.reserved_gib, float(reserved))
                run.step_lines = run.step_lines + 1
        elif "device mesh with" in line and (mesh := _mesh(line)):
            if run.tokens_per_s or run.memory_errors:  # a restart appends a new run to the same file
                self._runs.append(run := _LoggedRun())
            run.mesh = run.mesh or mesh
        elif "capacity: " in line and (capacity := _CAPACITY.search(line)):
            run.device = shipped_device(capacity[1], float(capacity[2]) * GIB)
        elif run.mesh and not run.tokens_per_s:
            self._set_up(run, line)

    def _set_up(self, run: _LoggedRun, line: str) -> None:
        if "Building " in line and ("Args(" in line or "with {" in line):
            self._model_lines = MOST_MODEL_LINES if line.rstrip().endswith("{") else 1
        if self._model_lines:  # newer versions print the arguments as indented JSON
            self._model_lines = 0 if "total parameters" in line else self._model_lines - 1
            run.model = dict(_PAIR.findall(line)) | run.model
        if count := re.search(r"size: (\d[\d,]{0,24}) total parameters", line):
            run.parameters = _whole(count[1])
        if "initialized with" in line:
            run.sizes |= {key: int(size[1]) for key, pattern in _SIZES.items() if (size := pattern.search(line))}
        if pipeline := _PIPELINE.search(line):
            run.pipeline = pipeline[1], int(pipeline[2]), int(pipeline[3])
        if policy := _REMAT_POLICY.search(line):
            run.saves_no_region = policy[1] == "none" or "'*'" in policy[2]
        run.signs.update(_SETUP.findall(line))

    def add_to(self, evidence: Evidence) -> list[str]:
        """Returns why any run could not be used."""
        evidence.skipped_lines += self._skipped
        evidence.device = evidence.device or next((run.device for run in self._runs if run.device), None)
        return evidence.add_runs(self._runs, self._plan)

    def _plan(self, run: _LoggedRun, notes: list[str]) -> Plan:
        from_start = bool(run.mesh) or 1 in run.tokens_per_s
        steady = after_warm_up(list(run.tokens_per_s), from_start=from_start)
        rates = [run.tokens_per_s[step] for step in steady if run.tokens_per_s[step] and step not in run.bad_steps]
        run.memory_errors.check(has_timed_steps=bool(rates))
        oom = run.memory_errors.ran_out
        if not oom:
            check_trained({step: "not finite" if step in run.bad_steps else "trained" for step in steady})
        if not rates and not oom:
            raise InputError("a run has no step after its warm-up, and no out-of-memory error")
        given = self._context.values
        found = Reading({"framework": "torchtitan", **_layout(run, given)})
        if "model" not in given and (model := _llama(run.model)):
            found.values["model"] = model
        if "fused_cross_entropy" not in given.get("job", {}):
            found.values["job"]["fused_cross_entropy"] = False
        strategy = found.values["strategy"]
        known = given.get("strategy", {})
        if (strategy or known) and "zero" not in known:
            strategy.setdefault("zero", 3)
        if run.saves_no_region:
            strategy["recompute_layers"] = "all"
        elif run.signs & set(_PARTIAL_RECOMPUTE) and not known.keys() & {"recompute_layers", "recompute_modules"}:
            strategy["recompute_modules"] = ["per_op"]
            notes.append(
                f"{self._path}: selective checkpointing is taken as per-operator; else give --recompute-layers"
            )
        if "step_tokens" in run.sizes and "compile" not in found.values["job"] | given.get("job", {}):
            notes.append(f"{self._path}: this release does not log whether it compiles; if it did, give --compile")
        plan = run_plan(found, self._context, run.device)
        counted = stored_parameters(plan.model)
        if run.parameters and abs(counted / run.parameters - 1) > 0.02:
            raise InputError(f"the run has {run.parameters:,} parameters, not {counted:,.0f}; give its --model")
        tokens = plan.job.global_batch * plan.job.seq_len
        measured = {"oom": oom, "step_time_s": tokens / (median(rates) * plan.cluster.gpus) if rates else None}
        if not oom and plan.chosen.pp > 1 and run.step_lines < plan.cluster.gpus * len(run.tokens_per_s):
            notes.append(f"{self._path}: memory is left out, since not every pipeline rank's is in the log")
        elif not oom:
            measured["peak_reserved_gib"] = run.reserved_gib or None
        return with_measured(plan, measured)


def _whole(digits: str) -> int:
    return int(digits.replace(",", ""))


def _mesh(line: str) -> dict[str, int]:
    if old := _OLD_MESH.search(line):
        pairs = list(zip(re.findall(r"\w+", old[1]), re.findall(r"\d+", old[2]), strict=False)) or [("dp_shard", "1")]
    else:
        pairs = re.findall(r"\b(pp|dp_replicate|dp_shard|cp|tp|ep|etp)=(\d{1,9})", line)
    return {name: int(size) for name, size in pairs if int(size)}


def _layout(run: _LoggedRun, given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The sections of a plan, as far as the set-up lines give them."""
    sections: dict[str, dict[str, Any]] = {"cluster": {}, "job": {}, "strategy": {}}
    if not run.mesh:
        return sections
    mesh = run.mesh
    sizes = run.sizes
    job = sections["job"]
    strategy = sections["strategy"]
    strategy |= {name: mesh.get(name, 1) for name in ("tp", "pp", "cp")}
    strategy |= {name: mesh[name] for name in ("ep", "etp") if name in mesh}
    strategy["dp"] = dp = math.prod(size for name, size in mesh.items() if name.startswith("dp"))
    sections["cluster"]["gpus"] = dp * strategy["tp"] * strategy["pp"] * strategy["cp"]
    if "dp_shard_in_ep" in mesh and "ep" not in given.get("strategy", {}):
        raise InputError("it does not give the expert-parallel degree; give --ep")
    if mesh.get("dp_replicate", 1) > 1:
        strategy["zero_group"] = dp // mesh["dp_replicate"] * strategy["cp"]
    job |= {key: sizes[key] for key in ("seq_len", "global_batch") if key in sizes}
    local_batch: float | None = sizes.get("local_batch")
    if sizes.get("seq_len") and {"step_tokens", "rank_tokens"} <= sizes.keys():
        job["global_batch"], local_batch = (sizes[key] / sizes["seq_len"] for key in ("step_tokens", "rank_tokens"))
    if local_batch and (run.pipeline or strategy["pp"] == 1):
        strategy["micro_batch"] = local_batch / (max(1, run.pipeline[1]) if run.pipeline else 1)
    if run.pipeline:
        name, _, stages = run.pipeline
        strategy["vpp"] = stages / strategy["pp"]
        if name.lower() in _SCHEDULES:
            strategy["schedule"] = _SCHEDULES[name.lower()]
        elif "schedule" not in given.get("strategy", {}):
            raise InputError(f"the simulator has no {name} schedule; give the nearest with --schedule")
    for section, key, value in (_SIGNS[sign] for sign in run.signs & _SIGNS.keys()):
        sections[section][key] = value
    if any("MXFP8" in sign for sign in run.signs):
        job["fp8_recipe"] = "mxfp8"
    return sections


def _llama(arguments: dict[str, str]) -> dict[str, Any] | None:
    """A dense Llama's shape from its arguments. The MLP's width is rounded as the reference code does it."""
    try:
        hidden, layers, heads, vocab, multiple = (int(arguments[key]) for key in _LLAMA_KEYS)
        kv_heads, factor = (
            None if arguments.get(key, "None") in ("None", "null") else float(arguments[key])
            for key in ("n_kv_heads", "ffn_dim_multiplier")
        )
        width = round_up(int((factor or 1) * (8 * hidden // 3)), multiple)
    except (KeyError, ValueError, ArithmeticError):
        return None
    if any("moe" in key for key in arguments):
        return None
    return {
        "layers": layers,
        "hidden": hidden,
        "ffn_hidden": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "vocab": vocab,
    }
