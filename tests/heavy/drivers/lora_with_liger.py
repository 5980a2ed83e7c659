"""A user's own LoRA script on the plain Trainer, with Liger's loss. PyTorch's operators stand in for its GPU kernel."""

import itertools
import sys

import peft
import torch
import transformers
from liger_kernel.transformers.model import loss_utils


def linear_cross_entropy(hidden_states, weight, target, *_, **__):
    return torch.nn.functional.cross_entropy((hidden_states @ weight.T).float(), target)


loss_utils.fixed_fused_linear_cross_entropy = linear_cross_entropy
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
arguments, _ = parser.parse_args_into_dataclasses(return_remaining_strings=True)
arguments.liger_kernel_config = {"rope": False, "rms_norm": False, "swiglu": False}
transformers.set_seed(0)
given = dict(itertools.pairwise(sys.argv))
model = transformers.AutoModelForCausalLM.from_pretrained(given["--model_name_or_path"], dtype=given["--dtype"])
model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(8, (32, 16))]
transformers.Trainer(model, arguments, train_dataset=samples).train()
