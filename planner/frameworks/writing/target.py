"""What a launcher's writer is given, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from simulator.scenario import Scenario
from simulator.spec import Job, Model, Strategy

# These keys of the job describe the data or the run. No launcher has a setting for them, so none refuses them.
DESCRIPTIVE_KEYS = frozenset(
    {"expert_load_spread", "trainer", "samples", "epochs", "max_steps", "sample_tokens", "padding", "packing"}
)


@dataclass(frozen=True)
class Export:
    """A plan in a launcher's own terms."""

    text: str  # the config or script
    data: dict[str, Any]  # the same for programs
    warnings: tuple[str, ...] = ()  # what the user should hear before launching
    files: Mapping[str, str] = field(default_factory=dict)  # the text of other files that it names, by their names


@dataclass(frozen=True)
class Run:
    """A plan that the target's framework accepts, with its layer split written out."""

    scenario: Scenario
    strategy: Strategy

    @property
    def model(self) -> Model:
        return self.scenario.model

    @property
    def job(self) -> Job:
        return self.scenario.job

    @property
    def layers(self) -> tuple[int, ...]:
        """The language model's layers on each stage."""
        return self.strategy.layers_per_stage or ()

    @property
    def recomputed(self) -> tuple[int, ...]:
        """The leading layers that each stage recomputes whole."""
        return self.strategy.recomputed(self.layers)

    @property
    def micro_batches(self) -> int:
        return self.job.global_batch // (self.strategy.dp * self.strategy.micro_batch)

    @property
    def recomputes_all(self) -> bool:
        return self.recomputed == self.layers

    @property
    def schedule(self) -> str:
        """With one chunk a rank, interleaving is plain 1F1B. Without a pipeline there is no choice."""
        s = self.strategy
        return "1f1b" if s.pp == 1 or (s.schedule == "interleaved" and s.vpp == 1) else s.schedule

    @property
    def sequence_parallel(self) -> bool:
        return self.strategy.sequence_parallel and self.strategy.tp > 1


@dataclass(frozen=True)
class Start:
    """How a shell script starts the job. Both texts are bash."""

    usage: str  # what the script's own arguments are
    setup: str  # runs once, before torchrun
    program: str  # follows torchrun's own options
    notes: Sequence[str]


@dataclass(frozen=True)
class Target:
    """One output format. A key of the model or job that it does not list is refused unless it has its default."""

    framework: str  # whose rules judge the strategy
    write: Callable[[Run], Export]
    job_keys: frozenset[str]
    model_keys: frozenset[str] | None = None  # None: the user's recipe or code defines the model
    # For a listed key whose values are words, those that it writes. Another word is refused.
    job_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    version: str | None = None  # the one release of the framework that this format is for
    reasons: Mapping[str, str] = field(default_factory=dict)  # why an unlisted key or word is refused
    limits: Callable[[Scenario], Iterable[str]] = lambda _: ()  # refusals that depend on values
    objections: Callable[[Run], Iterable[str]] = lambda _: ()  # where the format says less than its framework can
    start: Callable[[Run], Start] | None = None  # for frameworks that run under torchrun
    framework_for: Mapping[str, str] = field(default_factory=dict)  # replaces `framework`, by the plan's own

    def refusals(self, scenario: Scenario) -> list[str]:
        """Why this format cannot express the model or the job, whatever the strategy."""
        model = scenario.model
        job = effective_job(scenario)
        lost = [f"job.{key}" for key in changed_keys(job) if key not in self.job_keys | DESCRIPTIVE_KEYS]
        if self.model_keys is not None:
            lost += [f"model.{key}" for key in changed_keys(model) if key not in self.model_keys]
        why = [f"{key}: {self.reasons.get(key, 'it has no such setting')}" for key in lost]
        for key, words in self.job_values.items():
            if (word := getattr(job, key)) not in (*words, None):
                reason = self.reasons.get(f"job.{key}", f"it is exported only with {', '.join(words)}")
                why.append(f"job.{key} {word}: {reason}")
        return [*why, *self.limits(replace(scenario, job=job))]


def changed_keys(record: Model | Job) -> list[str]:
    fields = type(record).model_fields
    return [key for key, spec in fields.items() if getattr(record, key) != spec.get_default(call_default_factory=True)]


def effective_job(scenario: Scenario) -> Job:
    """The job, with the keys that have no effect on this model or precision back at their defaults."""
    job = scenario.job
    idle = []
    if job.precision != "fp8":
        idle.append("fp8_recipe")
    if not job.is_quantised:
        idle += ["fp8_attention", "fp8_param_gather"]
    if scenario.model.moe is None:
        idle += ["moe_routing", "moe_dispatcher", "fp8_dispatch", "expert_kernel"]
    if job.attention != "flash":
        idle.append("attention_kernel")
    if not job.fused_cross_entropy:
        idle.append("loss_kernel")
    if not job.cuda_graphs:
        idle.append("cuda_graph_scope")
    if job.fused_activation == scenario.framework.fused_activation:
        idle.append("fused_activation")
    if scenario.framework.data_parallel != "pytorch":
        idle.append("sync_each_batch")
    if not job.lora_rank:
        idle += ["lora_targets", "lora_dropout"]
    if set(job.lora_targets) == set(Job.model_fields["lora_targets"].default):
        idle.append("lora_targets")
    return job.replace(**{key: Job.model_fields[key].default for key in idle})
