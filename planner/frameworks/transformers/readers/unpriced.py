"""Warnings about the Trainer's arguments that change time or memory, and that a plan has no key for.

They need the model, the job and the device, so each takes `given`: what all the inputs say in the end.
"""

import math
from contextlib import suppress

from planner.frameworks.writing.tf32 import TRAINERS_SWITCH, tf32_note
from planner.inputs.added_memory import given_model, layer_parameters, warn_of_bytes
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings
from simulator.layers.shard import FP32, WORD
from simulator.spec import Device

# bitsandbytes has an fp32 scale for each 64 weights. Double quantisation, which the estimate assumes, makes it a byte.
PLAIN_SCALE_BYTES = (FP32 - 1) / 64
EVALUATED_LOGIT_BYTES = WORD + 2 * FP32  # the logits, their cast to fp32, and its log-softmax
EVALUATION_BATCH = 8  # the Trainer's default


def warn(arguments: Settings, given: Settings, device: Device | None, reading: Reading) -> None:
    with suppress(Unknown):
        _warn_of_true_fp32(arguments, given, device, reading)
    with suppress(Unknown):
        _warn_of_plain_scales(arguments, given, reading)
    with suppress(Unknown):
        _warn_of_evaluation(arguments, given, reading)


def _warn_of_true_fp32(arguments: Settings, given: Settings, device: Device | None, reading: Reading) -> None:
    if given.word("job.precision") != "fp32" or device is None or not device.has_bf16:
        return
    # Left unset, it is on only under torch.compile. axolotl's "auto" is on wherever the device has it.
    uses_tf32 = arguments.uses("tf32") if arguments.has("tf32") else given.on("job.compile")
    if not uses_tf32:
        reading.notes.append(f"the input leaves TF32 off, but {tf32_note(TRAINERS_SWITCH)}")


def _warn_of_plain_scales(arguments: Settings, given: Settings, reading: Reading) -> None:
    """Neither FSDP nor ZeRO shards the scales, which are no parameters."""
    if given.word("job.base_weights") != "nf4" or arguments.on("double_quantization", default=True):
        return
    model = given_model(given)
    quantised = layer_parameters(model) if model else math.inf
    name = arguments.spell("double_quantization")
    cause = f"{name} is off, where the estimate assumes it on; without it a quantised weight takes 0.375 bit more"
    warn_of_bytes(reading, name, cause, PLAIN_SCALE_BYTES * quantised)


def _warn_of_evaluation(arguments: Settings, given: Settings, reading: Reading) -> None:
    """Only training is priced. Evaluation keeps no activations, but its logits grow with its batch."""
    if not arguments.uses("do_eval", "eval_strategy", "evaluation_strategy", "eval_on_start"):
        return
    samples = arguments.count("per_device_eval_batch_size", default=EVALUATION_BATCH)
    trained_samples = arguments.need("per_device_train_batch_size")
    model = given_model(given)
    if samples <= trained_samples or model is None:
        return
    name = arguments.spell("per_device_eval_batch_size")
    cause = f"{name} is {samples}, where the estimate is for a training batch of {trained_samples}"
    sequences = samples if given.word("job.objective", default="sft") == "sft" else 2 * samples
    logits = sequences * given.need("job.seq_len") * model.vocab
    warn_of_bytes(reading, name, cause, EVALUATED_LOGIT_BYTES * logits)
