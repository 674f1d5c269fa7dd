"""The parts of a transformer. They know no family and no settings, only megatron-core's config."""
