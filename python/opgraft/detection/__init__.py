"""All that is particular to detectors."""
