"""The plan record: a search's input and output, an estimate's input, and a measured run."""

from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from planner import catalog
from planner.files import as_path, write_data
from planner.inputs.defaults import expert_cautions
from simulator.errors import InputError
from simulator.spec import Cluster, Constants, Job, Model, Record, Strategy
from simulator.spec.record import AnyCase, Gib, Numeric, Positive, SizeOrZero, suggest
from simulator.step.prediction import Prediction

Version = Annotated[Literal[1], Numeric]
SECTIONS: dict[str, type[Record]] = {"cluster": Cluster, "job": Job, "strategy": Strategy}
SECTION_OF = {key: section for section, record in SECTIONS.items() for key in record.model_fields}
LARGEST_FACTOR = 1e3
TOKEN_SIZED_BATCH = 250_000
LARGEST_USUAL_STEP_TOKENS = 2**25
NAMED_DOUBTS = 3  # beside a verdict
RUNS_THAT_VALIDATE = 3  # timed runs on a device, after which it no longer counts as unvalidated


class Measured(Record):
    """What happened in a real run. Memory is that of the fullest rank."""

    oom: bool = False
    step_time_s: Positive | None = None
    peak_allocated_gib: Annotated[Gib, Field(gt=0)] | None = None
    peak_reserved_gib: Annotated[Gib, Field(gt=0)] | None = None


class MeasuredStrategy(Record):
    strategy: Strategy
    measured: Measured


class MeasuredJob(Record):
    """Real runs that differ only in their strategy."""

    framework: Annotated[str, AnyCase]
    model: Model
    cluster: Cluster
    job: Job
    hook: str | None = None
    runs: tuple[MeasuredStrategy, ...]


def doubt_about(settings: Sequence[str]) -> str:
    """Words to put after a verdict, if any settings were left out that may decide the shape, layout or memory."""
    if not settings:
        return ""
    names = ", ".join(settings[:NAMED_DOUBTS])
    if len(settings) > NAMED_DOUBTS:
        names += f" and {len(settings) - NAMED_DOUBTS} more"
    return f" (in doubt: {names} may change the job or need more memory)"


_Factor = Annotated[float, Field(ge=1 / LARGEST_FACTOR, le=LARGEST_FACTOR), Numeric]


class Calibration(Record):
    """Factors on the shipped constants, learnt from a user's own runs, and those runs."""

    version: Version = 1
    device: str
    framework: Annotated[str, AnyCase] | None = None
    inter_node_gbit_per_gpu: Positive | None = Field(
        default=None, description="The network rate that timed collectives were set against"
    )
    timed_runs: SizeOrZero = Field(default=0, description="Those that the fit agrees with")
    fitted_on: tuple[str, ...] = Field(default=(), description="The evidence, one line a file")
    factors: dict[str, _Factor] = Field(default_factory=dict)
    step_time_fit: dict[str, tuple[_Factor, _Factor]] | None = Field(
        default=None, description="The factors that the step times in `jobs` have moved: before and after"
    )
    timed_parts: tuple[Literal["network", "fabric", "host"], ...] | None = Field(
        default=None, description="Those that were timed directly, and are not blamed for a slow run"
    )
    memory_gib: Annotated[Gib, Field(gt=0)] | None = Field(
        default=None, description="The device's capacity as its driver reports it, in place of the datasheet's"
    )
    jobs: tuple[MeasuredJob, ...] = Field(default=(), description="The runs, whose measurements outrank predictions")

    @field_validator("device")
    @classmethod
    def _usual_name(cls, name: str) -> str:
        return catalog.usual_name(name)

    def is_for(self, device_name: str) -> bool:
        return self.device == catalog.usual_name(device_name)

    @field_validator("factors", "step_time_fit")
    @classmethod
    def _known(cls, factors: dict[str, Any] | None) -> dict[str, Any] | None:
        for name in factors or ():
            if name not in Constants._fields:
                raise ValueError(f"unknown constant {name!r}; {suggest(name, Constants._fields)}")
        return factors


class Plan(Record):
    version: Version = 1
    framework: Annotated[str, AnyCase] = "megatron"
    framework_version: str | None = Field(default=None, description="The release whose rules the plan assumes")
    model: Model
    cluster: Cluster
    job: Job
    strategy: Strategy | None = None
    margin_gib: Gib | None = Field(default=None, description="Replaces the margin that `safe` sizes to the uncertainty")
    calibration: Calibration | None = None
    hook: str | None = Field(default=None, description="The name of a hook that must be given to price this plan")
    assumed: tuple[str, ...] = Field(
        default=(), description="Keys that the input left open, and that the planner chose"
    )
    notes: tuple[str, ...] = Field(default=(), description="What reading the input left out or had to interpret")
    doubts: tuple[str, ...] | None = Field(
        default=None, description="Settings of the input that were left out, and may decide the shape or the layout"
    )
    objections: tuple[str, ...] = Field(default=(), description="Why the framework would refuse the strategy")
    predicted: Prediction | None = None
    id: Any = None
    measured: Any = None
    meta: Any = None

    @property
    def chosen(self) -> Strategy:
        """The strategy, for work that cannot do without one."""
        if self.strategy is None:
            raise InputError("the input has no strategy; give flags such as --tp and --pp, or run `planner search`")
        return self.strategy

    def doubt(self) -> str:
        """Words to put after any verdict on the plan, such as that it is safe or that a framework would refuse it."""
        return doubt_about(self.doubts or ())

    def tokens_per_s_per_gpu(self) -> float:
        return self._prediction().tokens_per_s / self.cluster.gpus

    def tflops_per_gpu(self) -> float:
        """Model FLOPs without recompute, as published tables count them."""
        return self._prediction().mfu * catalog.device_of(self.cluster.device).bf16_tflops

    def _prediction(self) -> Prediction:
        if self.predicted is None:
            raise InputError("the plan has no prediction; `planner.estimate` gives it one")
        return self.predicted

    def cautions(self) -> list[str]:
        """What a user should hear before trusting the plan."""
        lines = list(self.notes)
        device = self.cluster.device_name
        if self.job.global_batch >= TOKEN_SIZED_BATCH and "job.global_batch" not in self.assumed:
            lines.append(
                f"global_batch counts sequences; if {self.job.global_batch:,} is tokens, "
                f"give {max(1, self.job.global_batch // self.job.seq_len)}"
            )
        tokens = self.job.global_batch * self.job.seq_len
        if tokens > LARGEST_USUAL_STEP_TOKENS and "job.global_batch" in self.assumed:
            lines.append(
                f"to keep the GPUs busy, a step of {tokens / 1e6:,.0f}M tokens was assumed, "
                "which may be too large to train well; give --global-batch"
            )
        lines += expert_cautions(self.model, self.job, self.framework)
        if self.calibration and not self.calibration.is_for(device):
            lines.append(f"the calibration was fitted on {self.calibration.device}, not on {device}")
        if self.calibration and self.calibration.framework not in (None, self.framework):
            lines.append(f"the calibration was fitted on {self.calibration.framework}, not on {self.framework}")
        rate = self.cluster.inter_node_gbit_per_gpu
        if self.calibration and (fitted := self.calibration.inter_node_gbit_per_gpu) and fitted != rate:
            lines.append(f"the calibration's network was fitted at {fitted:g} Gbit/s a GPU, not at {rate:g}")
        return lines

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as YAML, or as JSON if the name ends in .json."""
        write_data(as_path(path), self.to_dict())
