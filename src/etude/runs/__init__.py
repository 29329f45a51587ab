"""Recipes, overrides and the run folder."""
