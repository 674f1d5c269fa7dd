"""The parts of `tools/gpu-check`. Only `stages` and `mixed_sizes` need more than the standard library."""
