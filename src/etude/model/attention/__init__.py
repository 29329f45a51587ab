"""Attention over a token tree: the interface that layers call, and its implementations."""
