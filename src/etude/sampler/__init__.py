"""The built-in sampling engine."""
