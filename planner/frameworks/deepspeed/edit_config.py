"""A plan in a user's own DeepSpeed config."""

from planner.frameworks.deepspeed.write_config import TARGET
from planner.frameworks.editing.dialect import ABSENT, Dialect, Values, Written, flattened
from planner.frameworks.writing.target import Run

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_STEPS = "gradient_accumulation_steps"
# These sections count by being there, whatever else the user has put in them.
_WHOLE_SECTIONS = ("activation_checkpointing", "zero_optimization.offload_optimizer", "zero_optimization.offload_param")
# Under Megatron-DeepSpeed these are Megatron's to do.
_OF_THE_MODEL = ("tensor_parallel.", "expert_parallel.", "activation_checkpointing")


def _settings(run: Run, written: Written) -> Values:
    config = Written("deepspeed", TARGET.write(run).data)
    values = {name: value for name, value in flattened(config.values).items() if not name.startswith(_WHOLE_SECTIONS)}
    for name in _WHOLE_SECTIONS:
        stays = config.has(name) and written.has(name) and written.get(f"{name}.device") != "none"
        values[name] = written.get(name) if stays else config.get(name)
    for precision in ("bf16", "fp16"):
        values.setdefault(f"{precision}.enabled", False if written.has(f"{precision}.enabled") else ABSENT)
    if run.scenario.framework.name == "megatron":
        values = {name: value for name, value in values.items() if not name.startswith(_OF_THE_MODEL)}
        values[_TOTAL] = run.job.global_batch
    # Any two of the batch sizes give the third, and "auto" is for the training program to fill in.
    if written.has(_TOTAL) and _TOTAL in values and not written.has(_STEPS):
        del values[_STEPS]
    elif not written.has(_TOTAL):
        values.pop(_TOTAL, None)
    return {name: value for name, value in values.items() if written.get(name) != "auto"}


DIALECT = Dialect(lambda written: written.has("zero_optimization", _TOTAL, _MICRO, _STEPS), _settings, "deepspeed")
