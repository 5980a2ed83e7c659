"""A tuning's trials, as an Optuna study in its folder."""

import fcntl
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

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


class TrialStudy:
    """`fingerprints` stand for the job, and `versions` for the script or command that runs a trial.

    The first of each is stored, and any of them is recognised.

    A trial's plan, outcome and launcher are its user attributes, and its value is its step time.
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
        if in_memory:
            self.study = open_study(None, STUDY_NAME, sampler)
            stored = open_study(str(storage), STUDY_NAME, sampler) if storage.exists() else self.study
            self.study.add_trials([trial for trial in stored.trials if trial.state.is_finished()])
        else:
            self.study = open_study(str(storage), STUDY_NAME, sampler)
            stored = self.study
        if stored.user_attrs.get("job", fingerprints[0]) not in fingerprints:
            raise InputError(f"{folder} holds the trials of another job, or of other candidates; give a new --dir")
        self.study.set_user_attr("job", fingerprints[0])
        self._versions = versions
        self._given_back = set(stored.user_attrs.get("given back", []))  # numbers
        self._trials: dict[int, Trial] = {}  # by number
        self._trial_versions: dict[int, str] = {}
        self._launchers: dict[int, Launcher] = {}
        for frozen in self.study.trials:
            self._load(frozen)

    def _load(self, frozen: optuna.trial.FrozenTrial) -> None:
        begun = frozen.user_attrs.get("begun")
        if begun is None:  # killed between asking and starting
            self.study.tell(frozen.number, state=optuna.trial.TrialState.FAIL, skip_if_finished=True)
            return
        number = frozen.number + 1
        outcome = frozen.user_attrs.get("outcome") if frozen.state.is_finished() else None
        plan = Plan.parse(begun["plan"], f"trial {number}")
        self._trials[number] = Trial(number, plan, TrialOutcome(**outcome) if outcome else None)
        self._trial_versions[number] = begun["command"]
        self._launchers[number] = LAUNCHERS[begun["launcher"]](begun["mark"])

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

    def unfinished(self) -> list[tuple[Trial, Launcher]]:
        """Each with the launcher that started it."""
        return [(trial, self._launchers[number]) for number, trial in self._trials.items() if trial.outcome is None]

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

    def end(self, trial: Trial, outcome: TrialOutcome) -> Trial:
        trial = trial._replace(outcome=outcome)
        # A study that has its storage to itself numbers its trials as the storage does.
        running = optuna.Trial(self.study, trial.number - 1)
        running.set_user_attr("outcome", outcome._asdict())
        tell(self.study, running, trial.step_s)
        self._trials[trial.number] = trial
        return trial
