"""Rewrites that let TensorRT build a model without changing its results."""
