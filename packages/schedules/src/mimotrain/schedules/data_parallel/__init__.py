"""Wraps modules for data parallelism, and gives one view of their parameters and gradients under every wrapper."""
