"""Running a model in ONNX Runtime."""
