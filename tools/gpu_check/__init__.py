"""The parts of `tools/gpu-check`. Only `stages` needs more than the standard library."""
