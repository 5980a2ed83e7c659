"""The loop of a tuning: ask for a plan, start its trial, watch it, and tell the study."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from shlex import join
from statistics import median
from typing import Any

from planner.files import write_data
from planner.inputs.loading import Input
from planner.optimize.request import SpaceInput, load_job, load_space
from planner.optimize.study.loop import ask
from planner.optimize.study.storage import quiet
from planner.plan import Plan
from planner.scenarios import priced
from planner.trials.tuning.commands import CommandMaker, command_maker
from planner.trials.tuning.common_faults import common_fault
from planner.trials.tuning.folder import TrialCommand, TrialFolder
from planner.trials.tuning.launchers import Launcher, launcher_for
from planner.trials.tuning.outcomes import Cause, Watch, judge, judge_by_hand
from planner.trials.tuning.pools import Listed, Pool, Searched, digest, plan_key
from planner.trials.tuning.request import (
    CALIBRATION_FILE,
    PLAN_FILE,
    SECONDS_AN_HOUR,
    Stop,
    Trial,
    TrialOutcome,
    TuneOptions,
    TuneResult,
    seconds_a_token,
)
from planner.trials.tuning.sampler import BestChanceSampler
from planner.trials.tuning.study import TrialStudy, locked
from simulator.errors import InputError
from simulator.layers.hook import Hook

OnTrial = Callable[[Trial], None]  # called when a trial starts, and again when it has its outcome
MOST_REFUSALS_SHOWN = 3
FIRST_POLL_S = 0.01
LONGEST_POLL_S = 0.5
# Megatron's loss scale starts at 2**32, and halves with each step that it skips.
FP16_EXTRA_STEPS = 20
SKIPS_FIRST_STEPS = (
    f"fp16 skips its first steps while the loss scale comes down, so a trial runs {FP16_EXTRA_STEPS} more"
)
FRESH_ROUTER = (
    "a trial's router is fresh, and loads the experts unlike a trained one, so time and memory may differ in "
    "real training; calibrate on that run's log once it has settled"
)


def tune(
    inputs: Sequence[Input],
    settings: Mapping[str, Any],
    options: TuneOptions,
    *,
    candidates: Path | None = None,
    space: SpaceInput = None,
    hook: Hook | None = None,
    progress: OnTrial | None = None,
) -> TuneResult:
    """Tries plans of the job in `inputs`, or else the `candidates`. Called again on the same folder, it goes on."""
    if bool(inputs) == bool(candidates):
        raise InputError("give either INPUT, such as your launch script, or --candidates FILE")
    if candidates and space:
        raise InputError("--space narrows a search, and --candidates takes its place")
    read = [given for given in (*inputs, settings.get("calibration")) if isinstance(given, str | Path)]
    for name in (PLAN_FILE, CALIBRATION_FILE):
        if any((options.folder / name).resolve() == Path(given).resolve() for given in read):
            raise InputError(f"{options.folder / name} is an input, and the tuning would replace it; give a new --dir")
    pool: Pool
    if candidates:
        pool = Listed(candidates, settings, hook)
    else:
        narrowed = load_space(space, settings)
        pool = Searched(load_job(inputs, settings, narrowed), narrowed, hook)
    if pool.example.job.precision == "fp16":
        options = replace(options, steps=options.steps + FP16_EXTRA_STEPS)
    with quiet(), ExitStack() as stack:
        launcher = launcher_for(options, pool.example.cluster.gpus)
        maker = command_maker(inputs, settings, options, launcher.name, hook)
        if not options.dry_run:
            lock = stack.enter_context(locked(options.folder))
            stack.enter_context(launcher.guarded(lock))
        return _Tuning(pool, maker, launcher, options, hook, progress).run()


def _named(trials: Sequence[Trial]) -> str:
    numbers = ", ".join(str(trial.number) for trial in trials)
    return f"trials {numbers}" if len(trials) > 1 else f"trial {numbers}"


class _Tuning:
    def __init__(
        self,
        pool: Pool,
        maker: CommandMaker,
        launcher: Launcher,
        options: TuneOptions,
        hook: Hook | None,
        progress: OnTrial | None,
    ) -> None:
        self._maker = maker
        self._launcher = launcher
        self._options = options
        self._hook = hook
        self._progress = progress or (lambda trial: None)
        self._at_once = options.trials if options.dry_run else options.at_once or launcher.usual_at_once
        self._sampler = BestChanceSampler(pool, hook, lambda: self._study.counted(), self._can_afford, self._can_try)
        self._study: TrialStudy = TrialStudy(
            options.folder, self._sampler, pool.fingerprints(), maker.versions, in_memory=options.dry_run
        )
        self._running: dict[int, tuple[Trial, Watch]] = {}  # by number
        self._commands: dict[str, TrialCommand] = {}  # by the plan's key
        self._refusals: dict[str, str] = {}  # likewise: why no trial can be made of it
        self._preview = ""
        self._notes = list(pool.notes)
        if pool.example.model.moe and pool.example.job.moe_routing == "dropless":
            self._notes.append(FRESH_ROUTER)
        if pool.example.job.precision == "fp16":
            self._notes.append(SKIPS_FIRST_STEPS)

    def run(self) -> TuneResult:
        self._resume()
        self._give_back_after_raised_limits()
        try:
            self._start_trials()
            while self._running and self._launcher.name != "none" and not self._options.dry_run:
                self._wait_for_one()
                self._start_trials()
        finally:
            if self._launcher.name != "none" and not self._options.dry_run:
                for trial, watch in self._running.values():
                    self._study.end(trial, TrialOutcome("interrupted", elapsed_s=watch.elapsed_s()))
        if not self._study.counted():
            raise InputError(self._why_none())
        self._note_other_versions()
        fault = common_fault(self._study.counted(), self._options.folder)
        if fault is None:
            return self._result()
        self._notes.append(fault.words)
        result = self._result()  # which still shows them
        self._study.give_back(fault.trials)
        return result

    def _give_back_after_raised_limits(self) -> None:
        for trial in self._study.counted():
            if trial.outcome and trial.outcome.limit:
                flag, value = trial.outcome.limit
                if self._options.limits()[flag] > value:
                    self._study.give_back([trial])

    def _note_other_versions(self) -> None:
        """Their times stay: most edits leave the speed as it was, and measuring again would spend GPU-hours unasked."""
        others = self._study.of_other_versions()
        version = "another version of the script or command, or of a file that it names"
        if timed := [trial for trial in others if trial.step_s]:
            self._notes.append(
                f"{_named(timed)} ran under {version}. Such times still compete and calibrate, so if the change "
                "affects speed or memory, the answer is wrong: give a new --dir"
            )
        if too_large := [trial for trial in others if trial.outcome and trial.outcome.ending == "out of memory"]:
            self._notes.append(f"{_named(too_large)} ran out of memory under {version}, which no longer counts")

    def _resume(self) -> None:
        """Settles the trials that an earlier call left: scripts that the user was to run, or those that a kill cut."""
        for trial, launcher in self._study.with_launchers():
            if launcher.name == "none":
                self._read_by_hand(trial)
            elif trial.outcome is None:
                if not self._options.dry_run:  # which holds no lock, so the trial may be a live tuning's
                    launcher.stop_all()
                # Only a trial that had ended before the kill is believed.
                outcome = self._judge(trial, "CANCELLED" if self._folder(trial).is_running() else "")
                self._study.end(trial, outcome if outcome.measured else outcome._replace(ending="interrupted"))
        for trial in self._study.counted():
            if trial.outcome is None:
                self._keep_waiting(trial)

    def _read_by_hand(self, trial: Trial) -> None:
        """Even after its end, as the user may run it again or replace its log. A time gives way only to a time."""
        folder = self._folder(trial)
        outcome = judge_by_hand(folder, trial.plan, self._hook, self._options)
        if trial.outcome:
            # A file that was copied has a new time, so the elapsed one is no news.
            is_same = outcome and outcome._replace(elapsed_s=trial.outcome.elapsed_s) == trial.outcome
            has_news = not is_same if outcome else folder.is_running()
            would_lose_a_time = trial.step_s and not (outcome and outcome.ending == "finished")
            if not has_news or would_lose_a_time:
                return
            trial = self._study.reopen(trial)
        if outcome:
            self._progress(self._study.end(trial, outcome))

    def _keep_waiting(self, trial: Trial) -> None:
        """For the user to run it, if this call leaves trials to the user, and the script can still take its plan."""
        folder = self._folder(trial)
        can_run = folder.is_running() or self._what_runs(trial.plan) is not None
        if self._launcher.name != "none" or not can_run:
            self._study.end(trial, TrialOutcome("interrupted"))
            return
        watch = Watch(folder, self._options, self._expected_s(trial.plan))
        self._running[trial.number] = (trial, watch)
        if folder.is_running():
            return
        if folder.has_output():
            steps = folder.steps() or self._options.steps
            self._notes.append(
                f"the log of trial {trial.number} ends before its {steps} steps, and shows no error; "
                f"copy the whole of it to {folder.log}"
            )
        if self._options.dry_run:
            self._show(watch, self._commands[plan_key(trial.plan)])
        else:
            self._bring_up_to_date(trial)

    def _bring_up_to_date(self, trial: Trial) -> None:
        """Its scripts are rewritten only if they must be, since the user may have added to them."""
        folder = self._folder(trial)
        command = self._commands[plan_key(trial.plan)]
        is_current = trial not in self._study.of_other_versions() and folder.steps() == self._options.steps
        if not (is_current and folder.is_written_for_here()):
            folder.write_scripts(trial.plan, command, self._options.steps)
            self._study.mark_rewritten(trial)
            self._notes.append(f"trial {trial.number} is written anew, as its script, steps or folder have changed")
        folder.renew_mirror(command)

    def _show(self, watch: Watch, command: TrialCommand) -> None:
        """In a dry run, how the first trial would be started."""
        start = join(self._launcher.start_line(watch.folder, watch.limit_s))
        script = watch.folder.script_text(command, self._options.steps)
        self._preview = self._preview or "\n".join(filter(None, [start, script, command.script]))

    def _start_trials(self) -> None:
        study = self._study
        while len(self._running) < self._at_once and len(study.counted()) < self._options.trials:
            if common_fault(study.counted(), self._options.folder):
                return
            asked = ask(study.study, self._sampler.distributions)
            if asked is None:
                return
            plan = self._sampler.plan_of(asked).replace(calibration=None)
            trial = study.begin(asked, plan, self._launcher)
            watch = Watch(self._folder(trial), self._options, self._limit_s(plan))
            command = self._commands[plan_key(plan)]
            self._running[trial.number] = (trial, watch)
            if self._options.dry_run:
                self._show(watch, command)
                continue
            watch.folder.prepare(plan, command, self._options.steps)
            self._launcher.start(watch.folder, watch.limit_s)
            if self._launcher.name != "none":
                self._progress(trial)

    def _wait_for_one(self) -> None:
        pause_s = FIRST_POLL_S
        while True:
            for trial, watch in self._running.values():
                ending = self._launcher.ending(watch.folder)
                cause = watch.cause_to_stop()
                if ending is None and cause is None:
                    continue
                watched_s = 0 if ending else watch.elapsed_s()
                self._launcher.stop(watch.folder)
                cause = None if ending else cause
                outcome = self._judge(trial, ending or "", cause)
                if outcome.ending in ("hung", "timed out"):
                    outcome = outcome._replace(limit=watch.limit_behind(cause))
                ended = self._study.end(trial, outcome._replace(elapsed_s=max(outcome.elapsed_s, watched_s)))
                del self._running[trial.number]
                self._progress(ended)
                return
            time.sleep(pause_s)
            pause_s = min(LONGEST_POLL_S, 1.2 * pause_s)

    def _judge(self, trial: Trial, ending: str = "", cause: Cause | None = None) -> TrialOutcome:
        return judge(self._folder(trial), trial.plan, self._hook, self._options.steps, ending, cause)

    def _folder(self, trial: Trial) -> TrialFolder:
        return TrialFolder(self._options.folder, trial.number)

    def _expected_s(self, plan: Plan) -> float:
        """Its steps, and as long to start as the trials before it took."""
        assert plan.predicted
        steps = self._options.steps
        ended = self._study.counted()
        start_ups_s = [t.outcome.elapsed_s - steps * t.step_s for t in ended if t.outcome and t.step_s]
        return steps * plan.predicted.step_time_s + max(0.0, median(start_ups_s or [0]))

    def _affordable_s(self, plan: Plan) -> float:
        """How long the plan can run on what is neither spent nor set aside for running trials."""
        budget = self._options.budget_gpu_hours
        if budget is None:
            return math.inf
        set_aside = sum(trial.plan.cluster.gpus * watch.limit_s for trial, watch in self._running.values())
        return ((budget - self._study.gpu_hours()) * SECONDS_AN_HOUR - set_aside) / plan.cluster.gpus

    def _can_try(self, plan: Plan) -> bool:
        """Not if it differs from a tried plan only in what never reaches the command."""
        what_runs = self._what_runs(plan)
        others = (trial.plan for trial in self._study.counted() if plan_key(trial.plan) != plan_key(plan))
        return what_runs is not None and what_runs not in map(self._what_runs, others)

    def _what_runs(self, plan: Plan) -> str | None:
        """A digest of its trial's command and files, or None if no trial can be made of it."""
        key = plan_key(plan)
        if key not in self._commands and key not in self._refusals:
            try:
                self._commands[key] = self._maker.command_for(plan)
            except InputError as error:
                self._refusals[key] = str(error)
        command = self._commands.get(key)
        if command is None:
            return None
        if command.script is None or "PLANNER_PLAN" in command.script:  # it reads the whole plan
            return key
        script = [line for line in command.script.splitlines() if not line.startswith("# ")]
        texts = [*command.words, *script, *command.directives, *command.files.values()]
        return digest([text.replace(key, "") for text in texts])  # the copies of configs are named after the plan

    def _refusal_notes(self) -> list[str]:
        return [f"a promising plan was passed over: {why}" for why in self._refusals.values()][:MOST_REFUSALS_SHOWN]

    def _can_afford(self, plan: Plan) -> bool:
        return self._expected_s(plan) <= self._affordable_s(plan)

    def _limit_s(self, plan: Plan) -> float:
        """Trials that run at once share what is left of the budget."""
        free_places = self._at_once - len(self._running)
        share_s = max(self._expected_s(plan), self._affordable_s(plan) / free_places)
        return min(self._options.timeout_s, share_s)

    def _why_none(self) -> str:
        if self._sampler.refusal == "budget":
            return f"--budget {self._options.budget_gpu_hours:g} does not cover {self._options.steps} steps of any plan"
        return "no plan can be tried: " + next(iter(self._refusals.values()), "none has a chance to fit")

    def _stop(self) -> Stop:
        if self._options.dry_run:
            return "dry run"
        if self._running:
            return "waiting"
        if common_fault(self._study.counted(), self._options.folder):
            return "common fault"
        return "trial limit" if len(self._study.counted()) >= self._options.trials else self._sampler.refusal

    def _result(self) -> TuneResult:
        ended = [trial for trial in self._study.counted() if trial.outcome]
        calibration = self._sampler.recalibrate(ended)
        timed = [(seconds_a_token(trial.plan, trial.step_s), trial.number, trial) for trial in ended if trial.step_s]
        plan = None
        if timed:
            *_, fastest = min(timed)
            plan = priced(fastest.measured_plan().replace(calibration=calibration), self._hook)
        if not self._options.dry_run:
            for name, record in ((PLAN_FILE, plan), (CALIBRATION_FILE, calibration)):
                if record:
                    write_data(self._options.folder / name, record.to_dict())
        return TuneResult(
            plan=plan,
            calibration=calibration,
            trials=tuple(ended),
            stopped=self._stop(),
            folder=self._options.folder,
            apply_arguments=self._maker.apply_arguments,
            waiting=tuple(trial for trial, _ in self._running.values()),
            preview=self._preview,
            notes=tuple(dict.fromkeys([*self._notes, *self._refusal_notes(), *self._sampler.notes])),
        )
