"""Checkpoints in one logical format, which every layout writes and reads. Only `tensors` and `state` need torch."""
