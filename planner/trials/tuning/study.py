"""A tuning's trials, as an Optuna study in its folder."""

import fcntl
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import optuna

from planner.files import make_folder
from planner.optimize.study.loop import tell
from planner.optimize.study.storage import open_study
from planner.plan import Plan
from planner.trials.tuning.launchers import LAUNCHERS, Launcher
from planner.trials.tuning.request import Trial, TrialOutcome
from simulator.errors import InputError

STORAGE = "study.log"
STUDY_NAME = "tune"
LOCK_WAIT_S = 15  # longer than the guard of a killed tuning takes


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """One tuning at a time works in a folder. Gives the descriptor that holds the lock."""
    with (make_folder(folder) / ".lock").open("w") as file:
        deadline = time.monotonic() + LOCK_WAIT_S
        with suppress(OSError):  # some cluster file systems have no locks
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise InputError(f"another `planner tune` is working in {folder}")
                time.sleep(0.1)
        yield file.fileno()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _copy_in_memory(storage: Path, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    """It reads a copy of the file, as Optuna writes to any journal that it opens."""
    study = open_study(None, STUDY_NAME, sampler)
    if not storage.exists():
        return study
    with TemporaryDirectory() as scratch:
        copy = str(shutil.copyfile(storage, Path(scratch, STORAGE)))
        try:
            stored = open_study(copy, STUDY_NAME, sampler)
        except InputError as error:
            raise InputError(str(error).replace(copy, str(storage))) from None
        study.add_trials(stored.trials)
        for name, value in stored.user_attrs.items():
            study.set_user_attr(name, value)
    return study


class TrialStudy:
    """`fingerprints` stand for the job, and `versions` for the script or command that runs a trial.

    The first of each is stored, and any of them is recognised.

    A trial's plan, outcome and launcher are its user attributes, and its value is its step time. Optuna lets no
    finished trial change, so what is learnt of one later is in the study's attribute "trial N".
    """

    def __init__(
        self,
        folder: Path,
        sampler: optuna.samplers.BaseSampler,
        fingerprints: Sequence[str],
        versions: Sequence[str],
        *,
        in_memory: bool,
    ) -> None:
        storage = folder / STORAGE
        self.study = _copy_in_memory(storage, sampler) if in_memory else open_study(str(storage), STUDY_NAME, sampler)
        if self.study.user_attrs.get("job", fingerprints[0]) not in fingerprints:
            raise InputError(f"{folder} holds the trials of another job, or of other candidates; give a new --dir")
        self.study.set_user_attr("job", fingerprints[0])
        self._versions = versions
        self._given_back = set(self.study.user_attrs.get("given back", []))  # numbers
        self._trials: dict[int, Trial] = {}  # by number
        self._trial_versions: dict[int, str] = {}
        self._launchers: dict[int, Launcher] = {}
        for frozen in self.study.trials:
            self._load(frozen)

    def _load(self, frozen: optuna.trial.FrozenTrial) -> None:
        number = frozen.number + 1
        attributes = frozen.user_attrs | self._revised(number)
        begun = attributes.get("begun")
        if begun is None:  # killed between asking and starting
            self.study.tell(frozen.number, state=optuna.trial.TrialState.FAIL, skip_if_finished=True)
            return
        outcome = attributes.get("outcome") if frozen.state.is_finished() else None
        plan = Plan.parse(begun["plan"], f"trial {number}")
        self._trials[number] = Trial(number, plan, TrialOutcome(**outcome) if outcome else None)
        self._trial_versions[number] = attributes.get("rewritten for", begun["command"])
        self._launchers[number] = LAUNCHERS[begun["launcher"]](begun["mark"])

    def _revised(self, number: int) -> dict[str, Any]:
        return dict(self.study.user_attrs.get(f"trial {number}", {}))

    def _revise(self, number: int, name: str, value: object) -> None:
        self.study.set_user_attr(f"trial {number}", self._revised(number) | {name: value})

    def counted(self) -> list[Trial]:
        """Without those that were interrupted or given back, or that failed under a script or command since changed."""
        return [trial for trial in self._trials.values() if self._counts(trial)]

    def _counts(self, trial: Trial) -> bool:
        if trial.outcome is None or trial.step_s:
            return True
        if trial.outcome.ending == "interrupted" or trial.number in self._given_back:
            return False
        return self._trial_versions[trial.number] in self._versions

    def of_other_versions(self) -> list[Trial]:
        """Those that were made from another version of the script or command, whether they count or not."""
        return [trial for number, trial in self._trials.items() if self._trial_versions[number] not in self._versions]

    def give_back(self, trials: Iterable[Trial]) -> None:
        """These failed trials count no more. Their cause may be mended outside the script."""
        self._given_back.update(trial.number for trial in trials)
        self.study.set_user_attr("given back", sorted(self._given_back))

    def with_launchers(self) -> list[tuple[Trial, Launcher]]:
        """All trials, each with the launcher that started it."""
        return [(trial, self._launchers[number]) for number, trial in self._trials.items()]

    def gpu_hours(self) -> float:
        return sum(trial.gpu_hours for trial in self._trials.values())

    def begin(self, asked: optuna.Trial, plan: Plan, launcher: Launcher) -> Trial:
        trial = Trial(asked.number + 1, plan)
        begun = {
            "plan": plan.to_dict(),
            "command": self._versions[0],
            "launcher": launcher.name,
            "mark": launcher.mark,
        }
        asked.set_user_attr("begun", begun)
        self._trials[trial.number] = trial
        self._trial_versions[trial.number] = self._versions[0]
        self._launchers[trial.number] = launcher
        return trial

    def mark_rewritten(self, trial: Trial) -> None:
        """Its scripts are now those of the present version."""
        self._revise(trial.number, "rewritten for", self._versions[0])
        self._trial_versions[trial.number] = self._versions[0]

    def end(self, trial: Trial, outcome: TrialOutcome) -> Trial:
        """Also one that has ended before."""
        trial = trial._replace(outcome=outcome)
        # A study that has its storage to itself numbers its trials as the storage does.
        if self.study.get_trials(deepcopy=False)[trial.number - 1].state.is_finished():
            self._revise(trial.number, "outcome", outcome._asdict())
        else:
            running = optuna.Trial(self.study, trial.number - 1)
            running.set_user_attr("outcome", outcome._asdict())
            tell(self.study, running, trial.step_s)
        self._trials[trial.number] = trial
        return trial

    def reopen(self, trial: Trial) -> Trial:
        """One that has ended, and that the user has started again."""
        self._revise(trial.number, "outcome", None)
        self._given_back.discard(trial.number)
        self.study.set_user_attr("given back", sorted(self._given_back))
        self._trials[trial.number] = trial._replace(outcome=None)
        return self._trials[trial.number]
