"""The training loop and its parts: set-up, one step, evaluation, saving and stopping."""
