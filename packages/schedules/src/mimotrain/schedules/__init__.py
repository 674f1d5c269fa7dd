"""Runs a step's micro-batches forward and backward, across stages and modules."""
