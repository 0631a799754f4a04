"""Decides whether a model's results are right."""
