"""Dynamic dimensions, and the sizes at which an export is right."""
