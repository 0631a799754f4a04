"""Measures how far results are from the expected ones."""
