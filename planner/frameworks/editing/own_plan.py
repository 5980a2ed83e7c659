"""The planner's own plan files, as something to apply another plan to."""

from planner.frameworks.editing.dialect import ALWAYS, Dialect, Values, Written
from planner.frameworks.writing.target import Run
from simulator.spec import Strategy


def _settings(run: Run, written: Written) -> Values:
    values: Values = {"cluster.gpus": run.scenario.cluster.gpus}
    for section, record in (("job", run.job), ("strategy", run.strategy)):
        values |= {f"{section}.{key}": value for key, value in record.to_dict().items()}
    if run.scenario.framework.name != "megatron" or written.has("framework"):
        values["framework"] = run.scenario.framework.name
    for key in ("layers_per_stage", "dp"):  # these follow from the rest, unless the file has them
        is_derived = key == "dp" or len(set(run.layers)) == 1
        if is_derived and not written.has(f"strategy.{key}"):
            del values[f"strategy.{key}"]
    return values


# What was worked out for the old strategy goes when the strategy changes.
_OUTDATED = {" ".join(f"strategy.{key}" for key in Strategy.model_fields): "predicted objections"}
DIALECT = Dialect(lambda _: True, _settings, topics=_OUTDATED | {ALWAYS: "framework"})
