"""The types and protocols that every other package speaks. Nothing here imports torch."""
