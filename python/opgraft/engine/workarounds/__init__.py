"""Rewrites that let TensorRT build a model, and do not change its results."""
