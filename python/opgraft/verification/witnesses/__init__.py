"""Evidence that a difference beyond the tolerance is no fault."""
