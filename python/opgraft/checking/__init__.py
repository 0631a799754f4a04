"""Checks that a model gives the right numbers, and says where it does not."""
