"""The families of detectors. A new one is a file here, and a line in `family.FAMILIES`."""
