"""The versioned records that opgraft stores in a model."""
