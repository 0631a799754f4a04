"""What every operator is built from: its description, its node and its PyTorch registration."""
