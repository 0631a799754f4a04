"""Programs for working on opgraft. They are not installed with it."""
