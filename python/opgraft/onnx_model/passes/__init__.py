"""Changes to a graph."""
