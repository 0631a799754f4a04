"""Conversion to INT8."""
