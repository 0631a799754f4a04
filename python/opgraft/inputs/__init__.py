"""The samples that a model runs on."""
