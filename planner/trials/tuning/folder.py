"""One trial's files."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from planner.files import make_folder, write_json, write_text
from planner.plan import Plan
from planner.trials.tuning.mirror import mirror

LOG_SUFFIXES = (".log", ".out", ".err")
_STEPS = re.compile(r"(?m)^export PLANNER_STEPS=(\d{1,9})$")


@dataclass(frozen=True)
class TrialCommand:
    """What a trial runs."""

    words: Sequence[str]
    script: str | None = None  # a text that the words find at $PLANNER_SCRIPT
    directives: Sequence[str] = ()  # #SBATCH lines
    files: Mapping[Path, str] = field(default_factory=dict)  # edited copies of the configs that the script names
    inputs: Sequence[str] = ()  # paths that it reads, which may lie among earlier runs' outputs


class TrialFolder:
    def __init__(self, tuning: Path, number: int) -> None:
        self.path = tuning.resolve() / f"trial-{number}"
        self.script = self.path / "run.sh"
        self.plan = self.path / "plan.json"
        self.result = self.path / "result.json"
        self.log = self.path / "output.log"
        self.launcher_log = self.path / "slurm.log"
        self.work = self.path / "work"
        self._inner_script = self.path / "train.sh"
        self._started = self.path / "started"
        self._ended = self.path / "ended"
        self._status = self.path / "exit-status"

    def script_text(self, command: TrialCommand, steps: int) -> str:
        """It is the same whoever starts it, and it leaves all that `tune` needs to know in the folder."""
        variables: dict[str, object] = {
            "PLANNER_PLAN": self.plan,
            "PLANNER_RESULT": self.result,
            "PLANNER_STEPS": steps,
        }
        if command.script is not None:
            variables["PLANNER_SCRIPT"] = self._inner_script
        lines = [
            "#!/bin/bash",
            *command.directives,
            "# One trial of `planner tune`.",
            *(f"export {name}={_quoted(value)}" for name, value in variables.items()),
            "export PYTHONUNBUFFERED=1",
            f"export SLURM_SUBMIT_DIR={_quoted(self.work)}",  # which job scripts change to
            self._change_of_folder(),
            f"if rm {_quoted(self._ended)} 2> /dev/null; then  # it has run before",
            f"  mv -f {_quoted(self.log)} {_quoted(self.log)}.old",
            f"  rm -f {_quoted(self.result)} {_quoted(self._status)}",
            "fi",
            f"trap {shlex.quote(f'touch {_quoted(self._ended)}')} EXIT  # also if it is cancelled",
            f"touch {_quoted(self._started)}",
            f"{shlex.join(command.words)} >> {_quoted(self.log)} 2>&1",  # several nodes may each run it
            "status=$?",
            f'echo "$status" > {_quoted(self._status)}',
            'exit "$status"',
        ]
        return "\n".join(lines) + "\n"

    def _change_of_folder(self) -> str:
        return f"cd {_quoted(self.work)} || exit"

    def prepare(self, plan: Plan, command: TrialCommand, steps: int) -> None:
        for stale in (self.result, self.log, self.launcher_log, self._started, self._ended, self._status):
            stale.unlink(missing_ok=True)
        self.write_scripts(plan, command, steps)
        self.renew_mirror(command)

    def write_scripts(self, plan: Plan, command: TrialCommand, steps: int) -> None:
        make_folder(self.path)
        write_json(self.plan, plan.to_dict())
        if command.script is not None:
            write_text(self._inner_script, command.script)
        for path, text in command.files.items():
            write_text(path, text)
        write_text(self.script, self.script_text(command, steps))

    def renew_mirror(self, command: TrialCommand) -> None:
        """It holds copies of the user's small files, which go out of date. Files added or edited at its top stay."""
        make_folder(self.work)
        if not any(self._own_logs()):
            for entry in Path.cwd().iterdir():
                _remove_if_outdated(self.work / entry.name, entry)
        mirror(Path.cwd(), self.work, self.path.parent, command.inputs)

    def is_written_for_here(self) -> bool:
        """Not after the folder has moved."""
        return self._change_of_folder() in self._written_script()

    def steps(self) -> int | None:
        """Those that its script asks for."""
        found = _STEPS.search(self._written_script())
        return int(found[1]) if found else None

    def _written_script(self) -> str:
        return self.script.read_text("utf-8", errors="replace") if self.script.is_file() else ""

    def has_output(self) -> bool:
        return bool(self.logs()) or self.result.exists()

    def is_running(self) -> bool:
        """As far as its files tell: a script that was killed leaves no exit status either."""
        return self.started_at() is not None and self.exit_status() is None

    def logs(self) -> list[Path]:
        """The script's output, and then any that it sent to files of its own, or that the launcher wrote."""
        return [path for path in (self.log, *sorted(self._own_logs()), self.launcher_log) if path.is_file()]

    def _own_logs(self) -> Iterator[Path]:
        for parent, _, names in os.walk(self.work):  # which does not follow the links
            yield from (Path(parent, name) for name in names if name.endswith(LOG_SUFFIXES))

    def started_at(self) -> float | None:
        return self._started.stat().st_mtime if self._started.exists() else None

    def last_written_at(self) -> float:
        written = (path for path in (*self.logs(), self._started, self._status) if path.exists())
        return max((path.stat().st_mtime for path in written), default=0)

    def exit_status(self) -> int | None:
        text = self._status.read_text("utf-8").strip() if self._status.exists() else ""
        return int(text) if text.isdecimal() else None


def _remove_if_outdated(copy: Path, original: Path) -> None:
    """Links always count as outdated, since the working folder may have moved."""
    if copy.is_symlink():
        copy.unlink()
    elif copy.is_dir():
        shutil.rmtree(copy)  # which does not follow the links inside
    elif copy.exists() and original.exists() and original.stat().st_mtime >= copy.stat().st_mtime:
        copy.unlink()


def _quoted(value: object) -> str:
    return shlex.quote(str(value))
