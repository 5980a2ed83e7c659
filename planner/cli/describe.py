"""`planner describe`."""

from typing import Annotated

import typer

from planner.cli.options import HookFile, Inputs, Json, ScriptArguments, ScriptEnvironment, print_json, warn
from planner.inputs.hooks import load_hook, require_hook
from planner.inputs.loading import gather, read_model
from planner.report.models import description
from simulator.layers.counts import count_parameters

ModelName = Annotated[
    str | None, typer.Option("--model", help="The model, if the input lacks one: a preset or a file.")
]
Vocab = Annotated[
    str | None, typer.Option("--vocab", metavar="N", help="The vocabulary's size, if the input leaves it open.")
]


def command(
    inputs: Inputs,
    model_name: ModelName = None,
    vocab: Vocab = None,
    arg: ScriptArguments = None,
    env: ScriptEnvironment = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Show a model's shape and count its parameters."""
    reading = gather(inputs, {"model": model_name, "vocab": vocab, "arg": arg, "env": env})
    hook = load_hook(hook_file)
    require_hook(reading.values.get("hook"), hook)
    model = read_model(reading)
    counts = count_parameters(model, hook)
    warn(reading.notes)
    if as_json:
        print_json({"model": model.to_dict(), **counts._asdict()})
    else:
        print(description(model, counts))
