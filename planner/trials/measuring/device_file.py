"""The file beside a calibration that describes a device that is not shipped.

Its user edits it, and factors are relative to its figures. So a later measurement builds on it, and never replaces it.
"""

from pathlib import Path
from typing import NamedTuple, Self

from planner import catalog
from planner.files import guarding_inputs, read_text, write_data, write_text
from planner.frameworks.editing.draft import Uneditable
from planner.frameworks.editing.yaml_keys import with_key
from simulator.errors import InputError
from simulator.spec import Device


class DeviceFile(NamedTuple):
    path: Path  # beside the calibration that is written
    source: Path  # beside the calibration that is added to, or else the same

    @classmethod
    def beside(cls, output: Path, earlier: Path | None) -> Self:
        return cls(_beside(output), _beside(earlier or output))

    def read(self, name: str) -> Device | None:
        """What an earlier measurement wrote for the device of this name, with its user's edits."""
        if not self.source.exists():
            return None
        if self.path.exists() and read_text(self.path) != read_text(self.source):
            raise InputError(f"{self.path} would be replaced by {self.source}; move it, or choose another output")
        device = catalog.device_of(catalog.cluster_device(self.source))
        if device.name != name:
            raise InputError(
                f"{self.source} describes {device.name}, and this device is {name}; "
                "give the file with --device if it is meant, or else move it"
            )
        return device

    def write(self, device: Device, changed_keys: tuple[str, ...]) -> None:
        """Of a file that exists, only the values of `changed_keys` are replaced. Its comments stay too."""
        if not self.source.exists():
            write_data(self.path, device.to_dict())
            return
        if self.path.exists() and not changed_keys:
            return
        text = read_text(self.source)
        try:
            for key in changed_keys:
                text = with_key(text, [key], getattr(device, key), is_json=False)
        except Uneditable as error:
            raise InputError(f"{self.source}: {error}; give it with --device, which leaves it as it is") from None
        with guarding_inputs():  # afresh: the file was read, and is to be edited
            write_text(self.path, text)


def _beside(calibration: Path) -> Path:
    return calibration.parent / f"{calibration.stem}-device.yaml"
