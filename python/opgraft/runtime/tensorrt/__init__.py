"""Running a TensorRT engine."""
