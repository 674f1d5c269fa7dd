"""Uses a checkpoint without training: evaluation, generation and export. Nothing here writes to its run."""
