"""Launch scripts. The parser is imported only once a file is known to be one."""

from planner.inputs.reading import LAUNCH_FLAG, Reading, Source
from simulator.errors import InputError

_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".sub", ".pbs")


def read(source: Source) -> Reading | None:
    if source.suffix in (".yaml", ".yml", ".json", ".toml"):
        return None
    if source.suffix == ".py":
        raise InputError("a Python recipe is never run; give its settings as flags, or as the launcher's YAML or TOML")
    flagged = any(LAUNCH_FLAG.search(line.partition("#")[0]) for line in source.text.splitlines())
    if not (source.suffix in _SUFFIXES or source.text.startswith("#!") or flagged):
        return None
    from planner.frameworks.scripts.routing import read_script

    return read_script(source)
