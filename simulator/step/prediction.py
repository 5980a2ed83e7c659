"""What the simulator says about one strategy."""

from pydantic import Field

from simulator.spec import Record


class RankMemory(Record):
    """One pipeline rank at its peak."""

    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float = Field(description="Saved for backward by the micro-batches in flight, logits included")
    temporary_gib: float = Field(description="Workspace of the operator at the peak, and cached buffers")
    allocated_gib: float = Field(description="The sum of the above")
    needed_gib: float = Field(description="With fragmentation, the context and communicators; `fits` tests this")
    margin_gib: float = Field(description="`safe` asks for this much more")


class Prediction(Record):
    step_time_s: float
    step_time_range_s: tuple[float, float] = Field(description="An 80% interval")
    tokens_per_s: float
    mfu: float = Field(description="Model FLOPs, without recompute, over the 16-bit peak")
    peak_allocated_gib: float
    peak_reserved_gib: float
    capacity_gib: float
    host_memory_gib: float = Field(description="What offloading takes from one node")
    host_fits: bool | None = Field(default=None, description="If the cluster gives its host memory, and some is used")
    resume_needed_gib: float | None = Field(
        default=None, description="What resuming from a checkpoint needs, if that is more than any step does"
    )
    fits: bool
    safe: bool
    micro_batches: int
    time_by_cause_s: dict[str, float] = Field(description="Averaged over pipeline ranks; sums to the step time")
    memory_by_rank: tuple[RankMemory, ...]
    unvalidated: tuple[str, ...] = Field(description="Parts of the plan that no real run has tested")
    measured: tuple[str, ...] = Field(default=(), description="The keys above that come from a run of this very plan")
    simulated_step_time_s: float | None = Field(
        default=None, description="The simulator's own step time, where a calibration's runs corrected it"
    )

    @property
    def overfills_host(self) -> bool:
        return self.host_fits is False

    @property
    def fails_to_resume(self) -> bool:
        return (self.resume_needed_gib or 0) > self.capacity_gib
