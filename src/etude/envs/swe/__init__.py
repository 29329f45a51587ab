"""Repairing a repository."""
