"""Writing a model repository for NVIDIA Triton."""
