"""Trains a plan with the Trainer of torchtitan 0.2.2, from its exported TOML config, on random tokens."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "heavy/drivers"))
import stand_ins

stand_ins.replace("datasets", "wandb", "torch.utils.tensorboard")

from torchtitan import train as titan  # noqa: E402
from torchtitan.components.metrics import DeviceMemoryMonitor  # noqa: E402
from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.distributed import expert_parallel  # noqa: E402
from torchtitan.protocols.train_spec import register_train_spec  # noqa: E402

from planner.frameworks.torchtitan.toml_models import family_and_shape  # noqa: E402
from planner.frameworks.torchtitan.write_toml import TARGET  # noqa: E402

OWN_OPTIONS = "--model.name planned --model.flavor planned --training.steps 1000 --optimizer.lr 1e-7"


def random_batches(vocab, job_config, **_):
    while True:
        tokens = torch.randint(vocab, (job_config.training.local_batch_size, job_config.training.seq_len))
        yield {"input": tokens}, tokens


def echo(tensor, *_, **__):
    """Each absent peer sends as many tokens as it is sent."""
    return tensor.clone()


def train(run, meter, own_arguments):
    family, shape = family_and_shape(run.model)
    batches = partial(random_batches, run.model.vocab)
    own = replace(family, model_args={"planned": shape}, build_tokenizer_fn=None, build_dataloader_fn=batches)
    register_train_spec("planned", own)
    expert_parallel.all_to_all_single = echo
    expert_parallel.all_to_all_single_autograd = echo
    DeviceMemoryMonitor.reset_peak_stats = lambda _: None
    Path("job.toml").write_text(TARGET.write(run).text)
    options = [f"--{name}={value}" for name, value in own_arguments.items()]
    config = ConfigManager().parse_args(["--job.config_file", "job.toml", *OWN_OPTIONS.split(), *options])
    trainer = titan.Trainer(config)
    train_step = trainer.train_step

    def metered_step(batches):
        train_step(batches)
        meter.step_ended()

    trainer.train_step = metered_step
    meter.start()
    trainer.train()
