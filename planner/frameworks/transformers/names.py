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
