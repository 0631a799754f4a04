"""Changes a model's precision or operators, and writes it only once it is checked."""
