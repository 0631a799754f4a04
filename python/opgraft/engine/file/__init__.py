"""An engine's two files: the plan and its manifest."""
