"""Exporting a detector."""
