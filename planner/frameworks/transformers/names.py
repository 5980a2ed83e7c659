"""Hugging Face's names for what a plan calls otherwise."""

from planner.inputs.defaults import all_linear_misses_experts
from simulator.scenario import Scenario
from simulator.spec.job import LoraTarget

LORA_MODULES: dict[LoraTarget, str] = {
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "o": "o_proj",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
ALL_LINEAR = "all-linear"
WORDS_FOR_ALL = ("all", ALL_LINEAR, "all_linear")
_MIXTRAL_MODULES: dict[LoraTarget, str] = {"gate": "w1", "up": "w3", "down": "w2"}
# The modules of other families, each with the matrices that it stands for.
_OTHER_MODULES = {
    " ".join(WORDS_FOR_ALL): "q k v o gate up down",
    "qkv_proj query_key_value c_attn W_pack Wqkv wqkv": "q k v",
    "q_a_proj q_b_proj wq": "q",
    "kv_a_proj_with_mqa kv_b_proj": "k v",
    "wk": "k",
    "wv": "v",
    "dense out_proj wo": "o",
    "c_proj": "o down",
    "gate_up_proj": "gate up",
    "w1": "gate",
    "w3 dense_h_to_4h fc1 c_fc": "up",
    "w2 dense_4h_to_h fc2": "down",
}
TARGETS_OF_MODULE: dict[str, list[str]] = {
    **{module: [target] for target, module in LORA_MODULES.items()},
    **{module: targets.split() for modules, targets in _OTHER_MODULES.items() for module in modules.split()},
}


def lora_modules(scenario: Scenario) -> list[str] | None:
    """The modules with adapters; None if those are all the linear ones, which families name in many ways.

    peft passes over a name that matches nothing, so experts get both of the names that they may have.
    """
    model = scenario.model
    job = scenario.job
    is_all = set(job.lora_targets) == set(LORA_MODULES)
    if is_all and not all_linear_misses_experts(model, job.trainer, scenario.framework):
        return None
    modules = [LORA_MODULES[target] for target in job.lora_targets]
    if model.moe:
        modules += [module for target, module in _MIXTRAL_MODULES.items() if target in job.lora_targets]
    return modules
