"""Changes a user's own script or config to a plan.

The file is read as a plan of its own, and its dialect tells which settings differ from the wanted plan's. Those are
edited in memory, and the result is read again. One edit may move another value, as a batch size that a script works out
from TP does, so this repeats until nothing differs. A result that does not read back as the plan is never offered.
"""

import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from planner.files import naming
from planner.frameworks.editing import own_plan
from planner.frameworks.editing.checks import check_allowed, check_same_model, remaining_notes, starting_notes
from planner.frameworks.editing.dialect import ABSENT, Values, Written
from planner.frameworks.editing.documents import ConfigFile, Document, config_dialect, is_same
from planner.frameworks.editing.draft import Draft, Uneditable, as_saved, unified_diff
from planner.frameworks.editing.flag_files import flag_file
from planner.frameworks.editing.result import Applied, Change, listed
from planner.frameworks.editing.stated import Stated, differences, read_stated, run_of
from planner.frameworks.export import FORMATS
from planner.frameworks.scripts import edit as scripts
from planner.frameworks.scripts.edit_size import resize, size_changes
from planner.frameworks.scripts.read import is_script
from planner.frameworks.scripts.routing import Training, find_training
from planner.frameworks.writing.target import Run
from planner.inputs import native
from planner.inputs.caller import Caller
from planner.inputs.reading import DATA_SUFFIXES, Source
from planner.plan import Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy

MAX_ROUNDS = 4


def apply(
    plan: Plan,
    path: Path,
    output: Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    further: Callable[[Written], Values] | None = None,
    hook: Hook | None = None,
) -> Applied:
    """The file changed to the plan, or an InputError that lists the changes to make by hand. Nothing is run or written.

    With `output`, no original changes: the result is meant for that path, and names a copy of any config that changed.
    `settings` may hold a script's `arg` and `env`. `further` is asked about the command and each config for more to
    set, by "--flag", "$VARIABLE" or "dotted.key". The value ABSENT removes one.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    editing = _Editing(plan, path, Draft(path if output else None), settings or {}, hook)
    with naming(path):
        try:
            editing.reach_the_plan()
            if further:
                editing.set_further(further)
            return editing.result(output)
        except Uneditable as why:
            by_hand = listed(editing.changes.values(), path)
            advice = f". Make these changes by hand:{by_hand}" if by_hand else ""
            if output and editing.calls_scripts():
                advice = f". Without -o, the scripts that it calls can be edited too{advice}"
            raise InputError(f"cannot be edited safely: {why}{advice}") from None


def _named_configs(documents: list[Document]) -> list[tuple[Document, str, Path]]:
    """Each config that names another, with the key that does so and the other's path."""
    return [
        (document, *named)
        for document in documents
        if (named := document.dialect.named_config(document.written, document.path))
    ]


class _Editing:
    def __init__(self, plan: Plan, path: Path, draft: Draft, settings: Mapping[str, Any], hook: Hook | None) -> None:
        self.plan = plan.replace(strategy=checked_strategy(scenario_of(plan, hook), plan.chosen))
        self.path = path
        self.draft = draft
        self.settings = settings
        self.hook = hook
        self.changes: dict[tuple[Path, str], Change] = {}
        self.notes = [f"the real run may differ from the plan{plan.doubt()}"] if plan.doubts else []
        self.framework = plan.framework
        self.changes_framework = False

    def _stated(self) -> Stated:
        with self.draft.in_force():
            return read_stated(self.path, self.plan, self.settings)

    def _training(self) -> Training | None:
        with self.draft.in_force():
            source = Source(self.path, Caller.of(self.settings))
            if flag_file(source, self.framework) or not is_script(source):
                return None
            return find_training(source)

    def calls_scripts(self) -> bool:
        """Whether some of the command is written in another file."""
        source = Source(self.path, Caller.of(self.settings))
        if flag_file(source, self.framework) or not is_script(source):
            return False
        words = find_training(source).ways[0].launches[0].words
        return any(piece.written and piece.written.file != self.path for word in words for piece in word.pieces)

    def _documents(self) -> list[Document]:
        documents = self._direct_documents()
        for _, _, path in _named_configs(documents):
            with self.draft.in_force():
                written = Written(self.framework, Source(path).data, path.suffix.lower())
            if (dialect := config_dialect(written)) and all(path != other.path for other in documents):
                documents.append(ConfigFile(path, dialect, written))
        return documents

    def _direct_documents(self) -> list[Document]:
        training = self._training()
        with self.draft.in_force():
            source = Source(self.path)
            if training:
                return scripts.documents(training, self.framework)
            if native.is_own(source):
                return [ConfigFile(self.path, own_plan.DIALECT, Written(self.framework, source.data, source.suffix))]
            if flags := flag_file(source, self.framework):
                return [flags]
            if source.suffix not in DATA_SUFFIXES:
                return []
            written = Written(self.framework, source.data, source.suffix)
        dialect = config_dialect(written)
        return [ConfigFile(self.path, dialect, written)] if dialect else []

    def _wanted(self, own: Plan, documents: list[Document]) -> Run:
        """The plan under the file's framework. What the plan leaves open stays as the file has it."""
        same_framework = self.plan.framework == self.framework
        version = self.plan.framework_version if same_framework else own.framework_version
        if name := documents[0].dialect.format:
            version = FORMATS[name].version or version
        left_open = {key: getattr(own.job, key) for key, value in self.plan.job if value is None}
        job = self.plan.job.replace(**left_open)
        return run_of(self.plan.replace(framework=self.framework, framework_version=version, job=job), self.hook)

    def _own(self, stated: Stated, wanted: Run) -> Run:
        if self.changes_framework:
            return run_of(stated.plan, self.hook)
        version = wanted.scenario.framework.version
        return run_of(stated.plan.replace(framework=self.framework, framework_version=version), self.hook)

    def reach_the_plan(self) -> None:
        original = stated = self._stated()
        if not native.is_own(Source(self.path)):
            self.framework = stated.plan.framework
        if not (documents := self._documents()):
            raise InputError("it holds no strategy that `apply` can edit; `planner export` writes the plan afresh")
        if self.plan.framework != self.framework and self.plan.framework in documents[0].dialect.frameworks:
            self.framework = self.plan.framework
            self.changes_framework = True
        wanted = self._wanted(stated.plan, documents)
        check_allowed(wanted, self._own(stated, wanted), [document.dialect.format for document in documents])
        self.notes += starting_notes(self.plan, wanted, self._own(stated, wanted), self.hook)
        for _ in range(MAX_ROUNDS):
            before = dict(self.draft.texts)
            self._edit_once(stated, wanted)
            if self.draft.texts == before:
                break
            try:
                stated = self._stated()
            except InputError as error:
                raise Uneditable(f"the result could not be read back ({error})") from None
        else:
            raise Uneditable("its values keep changing one another")
        if self.changes_framework and stated.plan.framework != self.framework:
            raise Uneditable(f"the result would still be for {stated.plan.framework}")
        check_same_model(original, stated)
        only_held = documents[0].dialect.only_holds.split()
        self.notes += remaining_notes(stated, self._own(stated, wanted), wanted, only_held)

    def _edit_once(self, stated: Stated, wanted: Run) -> None:
        own = self._own(stated, wanted)
        changed_keys = {*differences(own, wanted), *stated.unknown}
        pending = []
        for document in self._documents():
            changes = document.dialect.changes(wanted, own, changed_keys, document.written)
            pending.append(self._recorded(document, changes))
        if training := self._training():
            with self.draft.in_force():
                sizes = size_changes(training, self.plan.cluster)
            for name, (old, new) in sizes.items():
                self._record(Change.of(self.path, name, old, new))
            if sizes:
                resize(training, self.draft, {name: new for name, (_, new) in sizes.items()})
                self.notes.append(
                    f"the script now starts {self.plan.cluster.gpus} GPUs; check its hosts and node ranks"
                )
        for index, changes in enumerate(pending):
            if changes:
                document = self._documents()[index]  # as the edits so far have left it
                self.notes += document.edit(self.draft, changes, document.dialect.spelt(wanted, document.written))

    def _recorded(self, document: Document, changes: Values) -> Values:
        """Those of the changes that are not yet so."""
        needed = {}
        for name, value in changes.items():
            current = document.current(name)
            is_variable = name.startswith("$")
            if is_same(name, current, value) or (is_variable and value is ABSENT):
                continue
            if is_variable and not document.holds_environment:
                self.notes.append(f"the file holds no environment; start the job with {name[1:]}={value}")
                continue
            needed[name] = value
            self._record(Change.of(document.path, name, current, value))
        return needed

    def _record(self, change: Change) -> None:
        self.changes.setdefault((change.file, change.setting), change)

    def set_further(self, further: Callable[[Written], Values]) -> None:
        for index in range(len(self._documents())):
            document = self._documents()[index]  # as the edits so far have left it
            if changes := self._recorded(document, further(document.written)):
                self.notes += document.edit(self.draft, changes, {})

    def result(self, output: Path | None) -> Applied:
        destinations = {path: path for path in self.draft.changed()}
        if output:
            destinations = self._copies_of_named_configs(output)
            for path in self.draft.changed().keys() - {self.path, *destinations}:
                destinations[path] = self._copy_of(path, output)
            destinations[self.path] = output
        texts = {path: as_saved(path, self.draft.text(path)) for path in (self.path, *destinations)}
        return Applied(
            text=texts[self.path],
            files={new: texts[path] for path, new in destinations.items()},
            diff="".join(unified_diff(path, new, texts[path]) for path, new in destinations.items()),
            changes=tuple(self.changes.values()),
            warnings=tuple(dict.fromkeys(self.notes)),
            modes={new: stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR for path, new in destinations.items()},
        )

    def _copy_of(self, config: Path, output: Path) -> Path:
        """Where a changed config goes. The new script is made to name it."""
        copy, name = self._place_of_copy(config, output)
        if training := self._training():
            scripts.point_to_copy(training, self.draft, config.name, name)
        return copy

    def _copies_of_named_configs(self, output: Path) -> dict[Path, Path]:
        """The same for those that a config names."""
        copies = {}
        for document, key, path in _named_configs(self._direct_documents()):
            if path in self.draft.changed():
                copies[path], name = self._place_of_copy(path, output)
                old = str(document.written.get(key))
                new = name if Path(name).is_absolute() else old.removesuffix(path.name) + name
                document.edit(self.draft, {key: new}, {})
        return copies

    def _place_of_copy(self, config: Path, output: Path) -> tuple[Path, str]:
        """Its path, and what replaces the config's own name where that is written."""
        name = f"{config.stem}.{output.stem}{config.suffix}"
        if output.resolve().parent == self.path.resolve().parent:
            return config.with_name(name), name
        copy = output.resolve().with_name(name)
        return copy, str(copy)
