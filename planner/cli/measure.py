"""`planner measure`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli.options import HookFile, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite, write_data
from planner.inputs.hooks import load_hook
from simulator.errors import InputError


@with_settings
def command(
    settings: Settings,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The calibration to write.")],
    inputs: Annotated[
        list[str] | None, Argument(metavar="INPUT...", help="The model, or the plan, whose shapes are timed.")
    ] = None,
    seconds: Annotated[
        float | None, Option(metavar="N", help="About how long the kernels run. Default: 120 on a GPU.")
    ] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Time this machine's kernels, memory and host with PyTorch, and under torchrun its links.

    A device that is not shipped is described in a second file, beside the calibration. A later measurement builds on
    that file, and keeps your edits.
    """
    from planner.report.trials.calibration import calibration_text
    from planner.trials.measuring.device_file import DeviceFile
    from planner.trials.measuring.run import measure

    earlier = Path(settings["calibration"]) if settings.get("calibration") else None
    device_file = DeviceFile.beside(output, earlier)
    refuse_overwrite(output, [*input_files(inputs or [], settings, hook_file), device_file.source])
    if not output.parent.is_dir():  # now, and not after minutes of measuring
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    measurement = measure(inputs or [], settings, device_file, seconds=seconds, hook=load_hook(hook_file))
    if measurement is None:  # the first rank reports
        return
    learnt, new_device, changed_keys = measurement
    warn(learnt.notes)
    if new_device:  # first, so that no calibration is left without the figures that it is relative to
        device_file.write(new_device, changed_keys)
    write_data(output, learnt.calibration.to_dict())
    if as_json:
        print_json(learnt.to_dict() | {"device_file": str(device_file.path) if new_device else None})
        return
    print(calibration_text(learnt, output))
    if changed_keys:
        print(f"The timed links set {', '.join(changed_keys)} in {device_file.path}")
    if new_device:
        print(f"This device is not shipped, so also add --device {shlex.quote(str(device_file.path))}")
