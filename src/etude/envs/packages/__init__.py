"""Environments as Python packages: writing, installing and finding them."""
