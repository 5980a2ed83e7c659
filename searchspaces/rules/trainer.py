"""What Hugging Face's Trainer, and the tools that are built on it, accept under any way of sharding."""

from collections.abc import Iterator

from searchspaces.rules.rules import parts_of, recomputes_layers
from simulator.layers.hugging_face_experts import adapted_expert_matrices
from simulator.scenario import Scenario
from simulator.spec import Job, Strategy

TITLES = {
    "transformers": "the Trainer",
    "trl": "TRL",
    "llama-factory": "LLaMA-Factory",
    "axolotl": "axolotl",
    "ms-swift": "ms-swift",
}
# These leave context parallelism to Accelerate. The others bring their own, or have none.
ON_ACCELERATE = ("transformers", "trl")


def cp_mode_of(job: Job, framework: str) -> str | None:
    """How this trainer splits a sequence over ranks, or None if it cannot."""
    if job.trainer == "llama-factory":
        return None
    if job.trainer == "axolotl":  # ring-flash-attn, whose kernel for packed sequences gathers keys and values
        return "all_gather" if job.packing else "ring"
    if job.trainer == "ms-swift" or framework == "transformers-deepspeed":  # Ulysses
        return "a2a"
    return "all_gather"  # PyTorch's own


def loss_needs_logits(job: Job) -> bool:
    """These trainers work out a preference loss themselves, from the logits."""
    return job.objective != "sft" and job.trainer in ("llama-factory", "ms-swift")


def check_sequence_split(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    if strategy.cp == 1:
        return
    job = scenario.job
    model = scenario.model
    title = TITLES[job.trainer]
    mode = cp_mode_of(job, scenario.framework.name)
    if mode is None:
        yield f"{title} has no context parallelism"
        return
    if strategy.cp_mode != mode:
        yield f"here {title} splits sequences by cp_mode {mode}"
    if job.attention != "flash":
        yield "CP needs flash attention"
    if job.seq_len % (2 * strategy.cp):
        yield f"2 x cp {strategy.cp} does not divide seq_len {job.seq_len}"
    if model.mamba or model.linear_attention or model.encoders:
        yield "CP is planned only for language models whose layers all have attention"
    if job.objective != "sft" and job.trainer != "ms-swift":
        yield f"{title} has no CP for preference pairs"
    if mode == "a2a" and model.heads % strategy.cp:
        yield f"cp {strategy.cp} does not divide the {model.heads} heads"
    if mode == "a2a" and model.kv_heads % strategy.cp and strategy.cp % model.kv_heads:
        yield f"cp {strategy.cp} neither divides the {model.kv_heads} KV heads nor is a multiple of them"
    if model.has_attention_sinks:
        yield "this CP has no attention sinks"
    if mode != "a2a" and "window" in parts_of(model):
        yield "this CP has no sliding window"


def _check_expert_adapters(scenario: Scenario) -> Iterator[str]:
    """What peft 0.22 refuses as it builds the model."""
    if not scenario.framework.stacks_experts:
        return
    adapted = adapted_expert_matrices(scenario.model, scenario.job, scenario.framework)
    if adapted and scenario.job.lora_dropout:
        yield "peft has no dropout for adapters on experts; give --lora-dropout 0, or --lora-targets q,k,v,o"
    if len(adapted & {"gate", "up"}) == 1:
        yield "the experts' gate and up are one tensor, so lora_targets needs both or neither"


def check_trainer(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    job = scenario.job
    title = TITLES[job.trainer]
    yield from _check_expert_adapters(scenario)
    if job.objective != "sft" and strategy.micro_batch % 2:
        yield "a preference pair is two sequences of one micro-batch, so micro_batch must be even"
    if job.fused_cross_entropy and loss_needs_logits(job):
        yield f"{title} has no fused loss for preference pairs"
    if job.base_weights != "bf16" and not job.lora_rank:
        yield f"base_weights {job.base_weights} are frozen, so they need lora_rank"
    if job.trainer == "axolotl" and job.packing and strategy.cp > 1 and strategy.micro_batch > 1:
        yield "axolotl's CP over packed sequences needs micro_batch 1"
    if job.activation_offload and job.trainer == "ms-swift":
        yield "offloaded activations are not planned for ms-swift"
    elif job.activation_offload and job.trainer in ON_ACCELERATE and scenario.framework.is_before("5.0"):
        yield "offloaded activations are not planned for transformers 4"
    elif job.activation_offload and job.trainer not in ("trl", "axolotl") and not recomputes_layers(strategy):
        yield f"{title} offloads only the inputs of recomputed layers; give --recompute-layers all"
