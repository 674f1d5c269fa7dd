"""Works out which ranks hold which module, and whether a layout can run. Nothing here imports torch."""
