"""ONNX graphs: reading, writing, analysing and changing them."""
