"""The time of each layer, from a runtime's own profiler."""
