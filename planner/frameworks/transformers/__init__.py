"""Hugging Face's Trainer, with Accelerate, TRL, LLaMA-Factory, axolotl and ms-swift around it."""
