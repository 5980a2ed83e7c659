"""The arguments and flags that commands share."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from planner import catalog
from planner.inputs.loading import complete, gather
from planner.plan import SECTIONS, Plan
from planner.report.words import printable_lines

INPUT_HELP = "A plan, a model or launcher file, or a preset. Several are merged in order."
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help=INPUT_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
HookFile = Annotated[
    Path | None, typer.Option("--hook", metavar="FILE", help="Run this Python file for your own layers.")
]
ScriptArguments = Annotated[
    list[str] | None, typer.Option("--arg", metavar="VALUE", help="A launch script's next argument. Repeatable.")
]
ScriptEnvironment = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="NAME=VALUE", help="A variable that a launch script is started with. Repeatable."),
]
Settings = dict[str, Any]

_GENERAL = {
    "model": ("--model", "The model, if the input lacks one: a preset or a file"),
    "vocab": ("--vocab", "The vocabulary's size, if the input leaves it to the tokenizer"),
    "framework": ("--framework", f"One of {', '.join(catalog.names('frameworks'))}. Default: megatron"),
    "framework_version": ("--framework-version", "Your release of it, such as 0.19.2. Default: the newest known"),
    "margin_gib": ("--margin", "GiB to keep free, in place of the margin that is sized to the uncertainty"),
    "calibration": ("--calibration", "A file from `planner calibrate`"),
}
_FIELDS = {key: field for record in SECTIONS.values() for key, field in record.model_fields.items()}
_SWITCHES = {key.replace("_", "-") for key, field in _FIELDS.items() if field.annotation in (bool, bool | None)}
_TRUTH = {"true", "false", "yes", "no", "on", "off", "1", "0", "auto"}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each key of cluster, job and strategy. It gets those in use as `settings`."""
    flags = _GENERAL | {key: ("--" + key.replace("_", "-"), field.description or "") for key, field in _FIELDS.items()}
    # A command's own flag of the same name, such as replay's --steps, keeps its meaning.
    flags = {key: flag for key, flag in flags.items() if key not in inspect.signature(command).parameters}
    added = [
        inspect.Parameter(
            key,
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(None, flag, help=f"{text}.", metavar="[BOOL]" if flag[2:] in _SWITCHES else "VALUE"),
            annotation=str,
        )
        for key, (flag, text) in flags.items()
    ]
    repeatable = {"arg": ScriptArguments, "env": ScriptEnvironment}
    added += [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for key, annotation in repeatable.items()
    ]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        settings = {key: value for key in (*flags, *repeatable) if (value := given.pop(key, None)) is not None}
        command(settings=settings, **given)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
    return _with_parameters(wrapper, [*own, *added])


def without_unused_settings(command: Callable[..., None], arguments: list[str]) -> Callable[..., None]:
    """Typer takes 15 ms to build the settings' flags. All are needed only for help, and to correct a misspelt one."""
    parameters = inspect.signature(command).parameters
    flags = {name: "--" + name.replace("_", "-") for name in parameters}
    used = {word.partition("=")[0] for word in arguments if word.startswith("--")}
    settings = {name for name in _FIELDS.keys() & flags if parameters[name].kind == inspect.Parameter.KEYWORD_ONLY}
    if not settings or not used <= {*flags.values(), "--json"}:
        return command
    kept = [parameter for name, parameter in parameters.items() if name not in settings or flags[name] in used]

    @functools.wraps(command)
    def lean(**given: Any) -> None:
        command(**given)

    return _with_parameters(lean, kept)


def _with_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def spell_out_switches(arguments: list[str]) -> list[str]:
    """Let a switch be written `--compile`, `--no-compile` or `--compile false`."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    spelt = list(arguments)
    for index, word in enumerate(arguments[:end]):
        if index and arguments[index - 1] == "--arg":  # a flag of the user's script
            continue
        following = "".join(arguments[index + 1 : index + 2]).lower()
        if word.startswith("--no-") and word[5:] in _SWITCHES:
            spelt[index] = f"--{word[5:]}=false"
        elif word.startswith("--") and word[2:] in _SWITCHES and not set(following.split(",")) <= _TRUTH:
            spelt[index] = f"{word}=true"
    return spelt


def load_plan(inputs: list[str], settings: Settings) -> Plan:
    plan = complete(gather(inputs, settings))
    warn(plan.cautions())
    return plan


def input_files(inputs: Iterable[str], settings: Settings, hook_file: Path | None) -> list[str]:
    """All that a command reads, which its output must not replace."""
    named = [*inputs, *(settings[key] for key in ("model", "device", "calibration") if key in settings)]
    named += [str(hook_file)] if hook_file else []
    return [str(Path(name, "config.json")) if Path(name).is_dir() else name for name in named]


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"warning: {printable_lines(line)}", file=sys.stderr)


def print_json(data: Any) -> None:
    print(json.dumps(data))
