"""FLOPs, parameters and memory, counted from the settings. Nothing here imports torch."""
