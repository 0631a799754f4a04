"""GPU memory, streams and arrays, for both runtimes."""
