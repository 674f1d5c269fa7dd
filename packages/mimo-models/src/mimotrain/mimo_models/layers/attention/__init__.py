"""Self-attention, from the fused projection to the kernel."""
