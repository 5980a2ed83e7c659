"""Builds the Typer application for one command line."""

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from planner.cli.options import without_unused_settings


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


def build(commands: Sequence[str], arguments: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    # Building a command's flags takes time, so build only the one that is asked for.
    for name in [name for name in commands if [name] == arguments[:1]] or commands:
        command = import_module(f"planner.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        elif [name] == arguments[:1]:
            app.command(name)(without_unused_settings(command, arguments))
        else:
            app.command(name)(command)
    return app
