"""Launch scripts. The parser is imported only once a file is known to be one."""

from planner.inputs.reading import DATA_SUFFIXES, LAUNCH_FLAG, Reading, Source
from simulator.errors import InputError

_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".sub", ".pbs")


def is_script(source: Source) -> bool:
    if source.suffix in DATA_SUFFIXES:
        return False
    if source.suffix in _SUFFIXES or source.text.startswith("#!"):
        return True
    return any(LAUNCH_FLAG.search(line.partition("#")[0]) for line in source.text.splitlines())


def read(source: Source) -> Reading | None:
    if source.suffix == ".py":
        raise InputError("a Python recipe is never run; give its settings as flags, or as the launcher's YAML or TOML")
    if not is_script(source):
        return None
    from planner.frameworks.scripts.routing import read_script

    return read_script(source)
