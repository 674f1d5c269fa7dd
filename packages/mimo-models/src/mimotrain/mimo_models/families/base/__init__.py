"""The settings that all families share, and the interfaces that a family implements."""
