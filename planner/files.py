"""Reading users' YAML and JSON within stated limits, and replacing files atomically."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from simulator.errors import InputError

MAX_FILE_BYTES = 4 * 2**20
MAX_NESTING = 64
MAX_VALUES = 200_000  # with YAML aliases expanded


def read_text(path: Path) -> str:
    """A config file's text: UTF-8, with or without a byte-order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a config file")
    return text


def read_data(path: Path) -> Any:
    """The contents of a YAML or JSON file."""
    text = read_text(path)
    try:
        return parse_json(text) if path.suffix.lower() == ".json" else parse_yaml(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise InputError("nested too deeply") from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None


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
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise InputError(f"line {key.start_mark.line + 1}: the key {key.value!r} appears twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 reads 010 as eight and 1:30 as ninety. As text, the first becomes ten and the second an error.
        return node.value if re.match(r"[-+]?0\d|.*:", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)


def parse_yaml(text: str) -> Any:
    try:
        _check_size(yaml.parse(text, _Loader))
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"not valid YAML: {' '.join(str(error).split())}".replace('"<unicode string>", ', "")
        ) from None


def _check_size(events: Iterable[yaml.Event]) -> None:
    """Count what the document would expand to, before building any of it."""
    total, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING:
            raise InputError(f"nested deeper than the limit of {MAX_NESTING} levels")
        if total > MAX_VALUES:
            raise InputError(f"holds more than the limit of {MAX_VALUES:,} values, with its aliases expanded")


def to_yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def refuse_overwrite(output: Path, inputs: Iterable[str | Path]) -> None:
    if any(os.path.exists(path) and output.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is also an input; choose another name for the output")


@contextmanager
def replacing(path: Path, *, binary: bool = False) -> Iterator[IO[Any]]:
    """Write a file that takes the place of `path` only once it is whole."""
    mode, encoding = ("wb", None) if binary else ("w", "utf-8")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open(mode, encoding=encoding) as file:
                yield file
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with draft.open(mode, encoding=encoding) as file:
                yield file
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def write_data(path: Path, data: Any) -> None:
    """JSON if the name says so, else YAML."""
    write_text(path, json.dumps(data, indent=2) + "\n" if path.suffix.lower() == ".json" else to_yaml(data))
