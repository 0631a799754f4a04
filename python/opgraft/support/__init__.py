"""Safe writing, shared libraries and the GPU's driver. All other packages may use these."""
