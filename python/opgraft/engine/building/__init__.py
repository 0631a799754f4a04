"""From an ONNX model to an engine."""
