"""Asks each fine-tuning tool's own parser. A request is {"tool", "file" or "words"}, or {"names_of": tool}."""

import dataclasses
import json
import os
import sys
from pathlib import Path

sys.path.append(str(Path(sys.prefix, "fine-tuning")))
os.environ.update(DISABLE_VERSION_CHECK="1", HF_HUB_OFFLINE="1", AXOLOTL_DO_NOT_TRACK="1", DS_ACCELERATOR="cpu")

import transformers
import yaml

transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def fields(*classes):
    return sorted({field.name for own in classes for field in dataclasses.fields(own) if field.init})


def names_of(tool):
    if tool == "llama-factory":
        from llamafactory.hparams.parser import _TRAIN_ARGS

        return fields(*_TRAIN_ARGS)
    if tool == "axolotl":
        from axolotl.integrations.liger.args import LigerArgs
        from axolotl.utils.schemas.config import AxolotlInputConfig

        return sorted({*AxolotlInputConfig.model_fields, *LigerArgs.model_fields})
    if tool == "ms-swift":
        from swift.arguments import SftArguments

        return fields(SftArguments)
    if tool == "accelerate":
        from accelerate.commands.config.config_args import ClusterConfig

        return [name for name in fields(ClusterConfig) if not name.endswith("_config")]
    import trl

    return fields(trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.RewardConfig, trl.ModelConfig, trl.ScriptArguments)


def of_trainer(arguments):
    """What a TrainingArguments would start."""
    zero = 0
    if arguments.deepspeed:
        zero = arguments.hf_deepspeed_config.get_value("zero_optimization.stage")
    elif arguments.fsdp:
        resharding = arguments.fsdp_plugin_args["reshard_after_forward"]
        zero = 3 if resharding in (True, "full_shard", "hybrid_shard") else 2
    return {
        "samples": arguments.per_device_train_batch_size,
        "accumulation": arguments.gradient_accumulation_steps,
        "checkpointing": bool(arguments.gradient_checkpointing),
        "zero": zero,
        "liger": arguments.use_liger_kernel,
    }


def llama_factory(request):
    from llamafactory.hparams.parser import _parse_train_args

    model, _, training, _, _ = _parse_train_args(yaml.safe_load(Path(request["file"]).read_text()))
    own = {"checkpointing": not model.disable_gradient_checkpointing, "liger": model.enable_liger_kernel}
    return of_trainer(training) | own


def axolotl(request):
    from axolotl.utils.config import prepare_plugins, validate_config
    from axolotl.utils.dict import DictDefault

    given = DictDefault(yaml.safe_load(Path(request["file"]).read_text()))
    assert set(given) <= set(names_of("axolotl")), "it would ignore a key"
    prepare_plugins(given)
    config = validate_config(given)
    fsdp = config.fsdp_config and json.loads(json.dumps(config.fsdp_config.to_dict()))
    training = transformers.TrainingArguments(  # as its trainer builder makes them
        per_device_train_batch_size=config.micro_batch_size,
        gradient_accumulation_steps=config.gradient_accumulation_steps,
        gradient_checkpointing=config.gradient_checkpointing,
        accelerator_config=config.accelerator_config and config.accelerator_config.to_dict(),
        fsdp=config.fsdp or bool(fsdp),
        fsdp_config=fsdp,
        deepspeed=config.deepspeed and json.loads(json.dumps(config.deepspeed)),
    )
    return of_trainer(training) | {"liger": bool(config.liger_rms_norm)}


def ms_swift(request):
    """Its own checks that need no model."""
    from swift.arguments import SftArguments

    SftArguments.__post_init__ = lambda arguments: (arguments._init_deepspeed(), arguments._init_fsdp())
    (given,) = transformers.HfArgumentParser(SftArguments).parse_args_into_dataclasses(request["words"])
    training = transformers.TrainingArguments(
        per_device_train_batch_size=given.per_device_train_batch_size,
        gradient_accumulation_steps=given.gradient_accumulation_steps or 0,  # 0: it works that out at the start
        gradient_checkpointing=given.gradient_checkpointing,
        use_liger_kernel=given.use_liger_kernel,
        fsdp=given.fsdp,
        fsdp_config=given.fsdp_config,
        deepspeed=given.deepspeed,
    )
    by_fsdp = bool(given.fsdp and given.fsdp_config.get("activation_checkpointing"))
    return of_trainer(training) | {"checkpointing": given.gradient_checkpointing or by_fsdp}


def trl(request):
    from trl.scripts.sft import make_parser

    return of_trainer(make_parser().parse_args_and_config(request["words"])[1])


def trainer(request):
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    training, others = parser.parse_args_into_dataclasses(request["words"], return_remaining_strings=True)
    return of_trainer(training) | {"others": [word for word in others if word.startswith("--")]}


def accelerate(request):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser

    options, *_ = _validate_launch_command(launch_command_parser().parse_args(["--config_file", request["file"], "x"]))
    if options.use_deepspeed:
        return {"zero": options.zero_stage}
    if not options.use_fsdp:
        return {"zero": 0}
    return {"zero": 3 if options.fsdp_reshard_after_forward else 2}


for line in sys.stdin:
    request = json.loads(line)
    if "names_of" in request:
        answer = names_of(request["names_of"])
    else:
        os.chdir(request["folder"])
        answer = globals()[request["tool"].replace("-", "_")](request)
    print("verdict:" + json.dumps(answer), flush=True)
