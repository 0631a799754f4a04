"""Describing the environment, and a model's file."""
