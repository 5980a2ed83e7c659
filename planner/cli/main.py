"""The `planner` command: finds the subcommand, and turns errors into exit statuses."""

import gc
import io
import os
import sys

from simulator.errors import NothingFitsError, PlannerError

# Each is a module of this package with a `command`: a function, or a Typer of subcommands.
COMMANDS = (
    "search",
    "estimate",
    "describe",
    "export",
    "apply",
    "verify",
    "launch",
    "balance",
    "simulate",
    "report",
    "tune",
    "measure",
    "calibrate",
    "trace",
    "replay",
    "presets",
)
INTERRUPTED, CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
LARGE_BLOCK_BYTES = 30 * 2**20


def run(arguments: list[str]) -> int:
    """Run one command line in this process, and return its exit status."""
    try:  # the imports too, as they take long enough to be interrupted
        from planner.cli.app import build
        from planner.cli.options import spell_out_switches
        from planner.files import guarding_inputs

        words = spell_out_switches(arguments)
        if arguments[:1] == ["tune"]:
            from planner.cli.tune import name_command_words

            words = name_command_words(words)
        with guarding_inputs():
            build(COMMANDS, arguments)(words, prog_name="planner")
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
    if sys.argv[1:2] not in (["launch"], ["tune"]):  # which hand their environment on
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the arrays are small, and idle threads spin
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them reads every installed package
    gc.set_threshold(2_000_000)  # imports and searches make many objects and few cycles
    # Once glibc has seen a block this large freed, it keeps smaller ones, and spares each array its page faults.
    bytes(LARGE_BLOCK_BYTES)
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
