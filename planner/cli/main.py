"""The `planner` command: finds the subcommand, and turns errors into exit statuses."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from planner.files import guarding_inputs
from simulator.errors import NothingFitsError, PlannerError

# Each is a module of this package with a `command`: a function, or a Typer of subcommands.
COMMANDS = (
    "search",
    "estimate",
    "describe",
    "export",
    "launch",
    "balance",
    "simulate",
    "report",
    "calibrate",
    "trace",
    "replay",
    "presets",
)
INTERRUPTED, CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def _show_version(asked: bool) -> None:
    if asked:
        print("planner", import_module("importlib.metadata").version("parallel-planner"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find how to split a model's training over GPUs. Start with: planner search llama3-8b --device a100"""


def _app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    # Building a command's flags takes time, so build only the one that is asked for.
    for name in [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS:
        command = import_module(f"planner.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def run(arguments: list[str]) -> int:
    """Run one command line in this process, and return its exit status."""
    from planner.cli.options import spell_out_switches

    try:
        with guarding_inputs():
            _app(arguments)(spell_out_switches(arguments), prog_name="planner")
    except SystemExit as stop:
        # Typer ends with 1 on a closed pipe, which here would say that nothing fits.
        return CLOSED_PIPE if isinstance(stop.__context__, BrokenPipeError) else int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        print(f"planner: {error.filename or 'cannot read or write'}: {error.strerror or error}", file=sys.stderr)
        return 2
    except PlannerError as error:
        print(f"planner: {error}", file=sys.stderr)
        return 1 if isinstance(error, NothingFitsError) else 2
    return 0


def main() -> None:
    if sys.argv[1:2] != ["launch"]:  # which hands its environment on
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the arrays are small, and idle threads spin
    gc.set_threshold(200_000)  # imports and searches make many objects and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):  # as the files are, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    status = run(sys.argv[1:])
    try:
        print(end="", flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and status != 2:
            print(f"planner: cannot write the output: {error.strerror}", file=sys.stderr)
            status = 2
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares the collections at exit
    sys.exit(status)
