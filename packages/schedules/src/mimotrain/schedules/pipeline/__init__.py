"""Adapts the language model and the encoders to megatron-core's pipeline schedules."""
