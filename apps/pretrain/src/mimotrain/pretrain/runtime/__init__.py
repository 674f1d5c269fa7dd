"""The model on its ranks: process groups, modules, the forward step and the optimizer."""
