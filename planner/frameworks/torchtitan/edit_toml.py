"""A plan in a user's own torchtitan TOML."""

from planner.frameworks.editing.dialect import ABSENT, RECOMPUTE, STAGES, Dialect, Values, Written, flattened
from planner.frameworks.torchtitan.write_toml import TARGET
from planner.frameworks.writing.target import Run

_USERS_OWN = ("model.name", "model.flavor", "model.hf_assets_path", "training.dataset")
_SHARDS = "parallelism.data_parallel_shard_degree"
_OTHER_SPLITS = "layers_per_stage first_stage_less_layers last_stage_less_layers split_points schedule_csv"


def _settings(run: Run, written: Written) -> Values:
    values = {name: value for name, value in flattened(TARGET.write(run).data).items() if name not in _USERS_OWN}
    if str(written.get(_SHARDS)) == "-1" or not written.has(_SHARDS):  # all the ranks that remain
        del values[_SHARDS]
    local_batch = values["training.local_batch_size"]
    if not written.has("training.global_batch_size") and local_batch * run.strategy.dp == run.job.global_batch:
        del values["training.global_batch_size"]
    if values["activation_checkpoint.mode"] != "selective":
        values["activation_checkpoint.selective_ac_option"] = written.get("activation_checkpoint.selective_ac_option")
    if not values["compile.enable"]:
        values["compile.components"] = written.get("compile.components")
    if written.has("model.converters"):  # the user's other converters stay
        others = [name for name in written.get("model.converters") if not name.endswith(("float8", "mx"))]
        values["model.converters"] = [*others, *values.get("model.converters", [])]
    return {_where_written(name, written): value for name, value in values.items()}


def _where_written(name: str, written: Written) -> str:
    """Before 0.1, the degrees stood under [training] and [experimental], and the local batch had another name."""
    table, _, key = name.partition(".")
    older = [f"training.{key}", f"experimental.{key}"] if table == "parallelism" else []
    if name == "training.local_batch_size":
        older = ["training.batch_size"]
    return next((place for place in (name, *older) if written.get(place) is not ABSENT), name)


DIALECT = Dialect(
    lambda written: written.framework == "torchtitan" and written.has("training", "parallelism", "model.flavor"),
    _settings,
    "torchtitan-toml",
    {
        STAGES: "parallelism.module_fqns_per_model_part "
        + " ".join(f"parallelism.pipeline_parallel_{name}" for name in _OTHER_SPLITS.split()),
        RECOMPUTE: "activation_checkpoint.mode activation_checkpoint.selective_ac_option",
        "job.global_batch": "training.global_batch_size",
    },
)
