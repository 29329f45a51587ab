"""Running code that nobody has read, in isolation."""
