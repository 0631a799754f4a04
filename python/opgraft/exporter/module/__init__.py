"""The user's module, its example inputs and its own results."""
