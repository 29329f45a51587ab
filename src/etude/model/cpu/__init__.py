"""The CPU back end: layers, matmuls and attention that are tuned for a few cores."""
