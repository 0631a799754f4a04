"""Strict stand-ins for a GPU, its driver and TensorRT, which compute through ONNX Runtime.

A name without a leading underscore must exist in the real package: test_real_names.py checks it.
"""
