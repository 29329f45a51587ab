"""The service from a user's machine. Nothing here imports torch."""
