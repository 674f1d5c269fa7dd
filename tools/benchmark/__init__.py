"""mimotrain against transformers' Trainer, on the same weights, samples, precision, optimizer and threads."""
