"""The base of every record, and the field types that read numbers as people type them."""

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from simulator.errors import InputError

GIB = 2**30
MAX_LAYERS = 4096
MAX_GPUS = 2**20
MAX_MICRO_BATCHES = 2**20
MAX_SIZE = 2**26  # any width, vocabulary, sequence length or batch


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    # Other tools say num_layers and hidden_size, and by letters alone those are nearest to the wrong keys.
    stem = re.sub(r"^(num_hidden|num_attention|num|n)_|_size$", "", word.lower())
    nearest = [stem] if stem in names else difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"expected one of {', '.join(names)}"


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if isinstance(value, str):  # YAML 1.1 reads 4e3 as text
        try:
            number = float(value)
            return int(number) if number.is_integer() else number
        except ValueError:
            raise ValueError(f"expected a number, not {value[:40]!r}") from None
    return value


def _gib(value: Any) -> Any:
    # Vendors' "80GB" is binary, so both spellings mean GiB.
    return _number(re.sub(r"(?i)\s*g(i?b)?$", "", value.strip()) if isinstance(value, str) else value)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _items(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


Numeric = BeforeValidator(_number)
AnyCase = BeforeValidator(_word)
CommaSeparated = BeforeValidator(_items)
Size = Annotated[int, Field(ge=1, le=MAX_SIZE), Numeric]
SizeOrZero = Annotated[int, Field(ge=0, le=MAX_SIZE), Numeric]
Layers = Annotated[int, Field(ge=1, le=MAX_LAYERS), Numeric]
LayersOrZero = Annotated[int, Field(ge=0, le=MAX_LAYERS), Numeric]
Ranks = Annotated[int, Field(ge=1, le=MAX_GPUS), Numeric]
Positive = Annotated[float, Field(ge=1e-9, le=1e15), Numeric]
NonNegative = Annotated[float, Field(ge=0, le=1e15), Numeric]
Gib = Annotated[float, Field(ge=0, le=1e6), BeforeValidator(_gib)]


@cache
def _keys(record: type[BaseModel]) -> frozenset[str]:
    return frozenset(record.model_fields)


class Record(BaseModel):
    """Frozen and strict about keys. A null value counts as an absent key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        fields = _keys(cls)
        if not fields.issuperset(values):
            unknown = next(key for key in values if key not in fields)
            raise ValueError(f"unknown key {unknown!r}; {suggest(str(unknown), fields)}")
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        """Build the record, or raise an InputError that names each bad key below `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(_explain(error, where)) from None

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, which are trusted to be valid."""
        return self.model_copy(update=changes)

    def derive(self, name: str, value: Any) -> None:
        """For validators: fill in a default that depends on other fields."""
        self.__dict__[name] = value

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON or YAML."""
        try:
            return self.model_dump(mode="json", exclude_none=True)
        except ValueError as error:
            raise InputError(f"`id`, `measured` and `meta` may hold only what JSON can: {error}") from None


def parse_value(kind: Any, value: Any, name: str) -> Any:
    """One value of a field type, or an InputError that names it."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(_explain(error, name)) from None


def _explain(error: ValidationError, where: str) -> str:
    problems = {}
    for problem in error.errors():
        # Pydantic adds the names of a union's members to the path.
        path = [str(step) for step in (where, *problem["loc"]) if re.fullmatch(r"\w+", str(step))]
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if problem["type"] == "missing":
            cause = "is missing"
        elif problem["type"] == "model_type":
            cause = "expected keys and values"
        elif problem["type"] != "value_error":
            cause = f"{cause}, not {problem['input']!r:.40}"
        key = ".".join(path)
        problems[key] = f"{key}: {cause}" if key else cause
    return "; ".join(list(problems.values())[:5])
