"""The settings on a command line, each with the words that make it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from planner.frameworks.scripts.program import LONG_NAMES, OVERRIDE, SHORT_OPTION
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import known_part, origin, shown

DIRECTIVE = "#SBATCH "  # leads the name of an option of Slurm's that stands in a comment
_FLAG = re.compile(r"(?P<name>--[^\s=]+)(?:[\s=]\s*(?P<value>.*))?", re.S)  # one word may hold both
_MORE_FLAGS = re.compile(r"(?i)\$[@*]|\$\w*(args|opt|flags|extra)\w*")
# An unknown word after a flag is its value, or holds more flags. Only a flag with such a name surely takes a value.
_TAKES_VALUE = re.compile(
    r"--(?!use-|no-|enable-|async-)(.*-)?(sizes?|layers|pipeline-(stage|rank)|granularity|method|modules|layout|format"
    r"|recipe|type|strategy|list|impl|scope|instances|dtype|algo|backend|length|save|load|checkpoint|dir|path|project"
    r"|name|entity|interval|iters|samples|steps|mins)"
)


def normal(name: str) -> str:
    """A flag is the same with dashes and with underscores."""
    return name.replace("_", "-") if name.startswith("--") else name


@dataclass
class Setting:
    """A `--flag`, an override `a.b=`, a `$VARIABLE` of the environment, or a directive."""

    name: str
    words: list[Text]
    values: list[Text]
    of_program: bool = False  # and not of its launcher

    @property
    def said(self) -> list[str]:
        return [value.chars.strip() for value in self.values]

    def for_sure(self) -> "Setting":
        """Without an unknown word after it that may not be its own."""
        if len(self.words) > 1 and is_wholly_unknown(self.words[1].chars) and not _TAKES_VALUE.fullmatch(self.name):
            return Setting(self.name, self.words[:1], [], self.of_program)
        return self


@dataclass
class CommandLine:
    words: Sequence[Text]
    settings: list[Setting] = field(default_factory=list)

    def named(self, name: str) -> list[Setting]:
        return [setting for setting in self.settings if setting.name == normal(name)]

    def said(self) -> dict[str, list[str]]:
        """Each setting's values. A later one replaces an earlier one."""
        return {setting.name: setting.said for setting in self.settings}

    def without(self, settings: Sequence[Setting]) -> list[str]:
        left_out = [word for setting in settings for word in setting.words]
        return [word.chars for word in self.words if not any(word is own for own in left_out)]


def command_line(
    words: Sequence[Text],
    program: int = 0,
    environment: Mapping[str, Text] | None = None,
    directives: Sequence[Text] = (),
) -> CommandLine:
    """`program` is the position at which the launcher's options end."""
    settings = [*_options(directives, DIRECTIVE), *_options(words[:program]), *_arguments(words[program:])]
    settings += [Setting(f"${name}", [], [value]) for name, value in (environment or {}).items()]
    return CommandLine(words, settings)


def _started(word: Text, form: re.Match[str], name: str) -> Setting:
    return Setting(name, [word], [word[form.start("value") :]] if form["value"] else [])


def _options(words: Sequence[Text], prefix: str = "") -> list[Setting]:
    """A launcher's options, which have one value at most."""
    options = []
    for word, following in zip(words, [*words[1:], None], strict=False):
        if form := _FLAG.fullmatch(word.chars) or SHORT_OPTION.fullmatch(word.chars):
            option = _started(word, form, prefix + normal(LONG_NAMES.get(form["name"], form["name"])))
            if not option.values and following and not following.chars.startswith("-"):
                option.words.append(following)
                option.values.append(following)
            options.append(option)
    return options


def _arguments(words: Sequence[Text]) -> list[Setting]:
    settings: list[Setting] = []
    open_flag: Setting | None = None
    for word in words:
        if form := _FLAG.fullmatch(word.chars):
            open_flag = _started(word, form, normal(known_part(form["name"])))
            settings.append(open_flag)
        elif (form := OVERRIDE.fullmatch(word.chars)) and ("." in form["key"] or open_flag is None):
            settings.append(_started(word, form, form["key"] + "="))
            open_flag = None
        elif open_flag and _is_value(word.chars, open_flag):
            open_flag.words.append(word)
            open_flag.values.append(word)
        else:
            open_flag = None
    for setting in settings:
        setting.of_program = True
    return settings


def is_wholly_unknown(word: str) -> bool:
    return bool(origin(word)) and not known_part(word)


def _is_value(word: str, flag: Setting) -> bool:
    if not is_wholly_unknown(word):
        return word == "" or bool(word.strip())  # a backslash before a space leaves a blank word
    return not flag.values and bool(_TAKES_VALUE.fullmatch(flag.name) or not _MORE_FLAGS.fullmatch(shown(word)))
