"""Runs megatron-core, which names CUDA directly, on a CPU."""
