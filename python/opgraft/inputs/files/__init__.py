"""Inputs and results in files."""
