"""Tracing a module with PyTorch's exporter."""
