"""Skill libraries: storing and finding skills, and training a curator of them."""
