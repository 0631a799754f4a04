"""The signatures of `export`, `convert` and `verify`."""
