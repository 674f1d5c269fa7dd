"""How many samples a training step takes."""
