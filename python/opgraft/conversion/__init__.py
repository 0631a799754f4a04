"""Changes a graph, checks it, and saves it."""
