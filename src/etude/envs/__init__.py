"""The built-in environments, and finding an environment by name."""
