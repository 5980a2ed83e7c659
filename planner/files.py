"""Reading users' YAML and JSON within stated limits, and replacing files atomically."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import yaml

from simulator.errors import InputError

MAX_FILE_BYTES = 4 * 2**20
MAX_NESTING = 64
MAX_VALUES = 200_000  # with YAML aliases expanded
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
_read: ContextVar[set[Path]] = ContextVar("read")
_drafts: ContextVar[Mapping[Path, str]] = ContextVar("drafts")


@contextmanager
def naming(origin: object) -> Iterator[None]:
    """An InputError from within starts with the name of the file that it is about, once."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {str(error).removeprefix(f'{origin}: ')}") from None


def as_path(given: object) -> Path:
    """A file's name, or an InputError for what cannot be one."""
    try:
        path = Path(given)  # type: ignore[arg-type]
        if b"\0" not in os.fsencode(path):
            return path
    except (TypeError, ValueError):
        pass
    raise InputError(f"{str(given) if isinstance(given, Path) else given!r:.80} cannot be a file's name")


def read_text(path: Path) -> str:
    """A config file's text: UTF-8, with or without a byte-order mark."""
    if (drafts := _drafts.get({})) and path.resolve() in drafts:
        return drafts[path.resolve()]
    try:
        with as_path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    _read.get(set()).add(path)
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a config file")
    return text


@contextmanager
def reading_drafts(drafts: Mapping[Path, str]) -> Iterator[None]:
    """Within this, these files read as these texts. That is how an edit is tried before anything is written."""
    token = _drafts.set({path.resolve(): text for path, text in drafts.items()})
    try:
        yield
    finally:
        _drafts.reset(token)


def read_data(path: Path) -> Any:
    """The contents of a YAML or JSON file."""
    text = read_text(path)
    with naming(path):
        return parse_json(text) if path.suffix.lower() == ".json" else parse_yaml(text)


def parse_json(text: str) -> Any:
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(data)
    return data


def _check_nesting(data: Any) -> None:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise InputError(_TOO_DEEP)


def _without_duplicates(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise InputError(f"the key {key!r} appears twice")
            seen.add(key)
    return values


class _Loader(yaml.CSafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node not in self._checked:  # only before `<<` adds the keys that its own may replace
            self._checked.add(node)
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
                if key.value in seen:
                    raise InputError(f"line {key.start_mark.line + 1}: the key {key.value!r} appears twice")
                seen.add(key.value)
        super().flatten_mapping(node)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 reads 010 as eight and 1:30 as ninety. As text, the first becomes ten and the second an error.
        return node.value if re.match(r"[-+]?0\d|.*:|.{100}", node.value) else self.construct_yaml_int(node)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def construct_fraction(self, node: yaml.ScalarNode) -> float | str:
        return node.value if ":" in node.value else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_fraction)
for _tag in ("timestamp", "binary"):  # no key takes these, and a name may look like a date
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def parse_yaml(text: str) -> Any:
    try:
        _check_size(yaml.parse(text, _Loader))
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:  # the last three from tags such as !!bool
        cause = " ".join(str(error).split()).replace('"<unicode string>", ', "")
        if mark := getattr(error, "problem_mark", None):  # quoted, so that a tab or an odd space shows
            cause += "".join(f": {line[:80]!r}" for line in text.split("\n")[mark.line : mark.line + 1] if line)
        raise InputError(f"not valid YAML: {cause}") from None


def _check_size(events: Iterable[yaml.Event]) -> None:
    """Count what the document would expand to, before building any of it."""
    total = 0
    sizes = dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 64  # an alias repeats a long text too
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        if len(opened) > MAX_NESTING:
            raise InputError(_TOO_DEEP)
        if total > MAX_VALUES:
            raise InputError(f"holds more than the limit of {MAX_VALUES:,} values, with its aliases expanded")


def to_yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def refuse_overwrite(output: Path, inputs: Iterable[str | Path]) -> None:
    if any(os.path.exists(path) and output.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is also an input; choose another name for the output")


def require_folder_of(output: Path) -> None:
    """Refuses an output that could not be written, before the work that leads to it."""
    if not output.absolute().parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """Within this, no file that was read is replaced. That covers those that an input names, such as its model."""
    token = _read.set(set())
    try:
        yield
    finally:
        _read.reset(token)


@contextmanager
def replacing(path: Path, *, binary: bool = False) -> Iterator[IO[Any]]:
    """Write a file that takes the place of `path` only once it is whole."""
    path = as_path(path)
    mode, encoding = ("wb", None) if binary else ("w", "utf-8")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open(mode, encoding=encoding) as file:
                yield file
            return
        refuse_overwrite(path, _read.get(set()))
        target = path.resolve()
        draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")  # threads may save at once
        try:
            with draft.open(mode, encoding=encoding) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # some file systems report a full disk only now
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def make_folder(folder: str | os.PathLike[str]) -> Path:
    try:
        as_path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    return Path(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")


def write_data(path: Path, data: Any) -> None:
    """JSON if the name says so, else YAML."""
    if path.suffix.lower() == ".json":
        write_json(path, data)
    else:
        write_text(path, to_yaml(data))
