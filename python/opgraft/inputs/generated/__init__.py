"""Valid inputs for a model when the user gives none."""
