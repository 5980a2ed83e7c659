"""Megatron-LM, with NeMo and Megatron-Bridge."""
