"""Hugging Face's names for what a plan calls otherwise."""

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
# The modules of other families, each with the matrices that it stands for.
_OTHER_MODULES = {
    "all all-linear all_linear": "q k v o gate up down",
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
