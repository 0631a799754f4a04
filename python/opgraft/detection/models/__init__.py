"""PyTorch detectors in which no shape depends on the data."""
