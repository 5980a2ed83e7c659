"""`planner presets`."""

from planner import catalog
from planner.cli.options import Json, print_json
from planner.inputs.huggingface.config import model_types
from planner.report.models import listing
from simulator.layers.counts import count_parameters
from simulator.spec import Model


def command(as_json: Json = False) -> None:
    """List the shipped models, devices, frameworks and search spaces."""
    models = {name: count_parameters(Model.parse(catalog.entry("models", name))) for name in catalog.names("models")}
    devices = [catalog.device(name) for name in catalog.names("devices")]
    frameworks = [catalog.framework(name) for name in catalog.names("frameworks")]
    measured = catalog.fitted().measured_devices
    spaces = catalog.names("spaces")
    if not as_json:
        print(listing(models, devices, measured, frameworks, spaces, model_types()))
        return
    print_json(
        {
            "models": [{"name": name, **counts._asdict()} for name, counts in models.items()],
            "devices": [{**device.to_dict(), "validated": device.name in measured} for device in devices],
            "frameworks": [{"name": framework.name, "version": framework.version} for framework in frameworks],
            "spaces": [{"name": name} for name in spaces],
            "huggingface_model_types": model_types(),
        }
    )
