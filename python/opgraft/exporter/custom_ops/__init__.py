"""Exporting our operators and the user's own."""
