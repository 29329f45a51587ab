"""Commands that work on an environment or a recipe without training it."""
