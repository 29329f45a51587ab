"""Saying what a long wait is for, from code that has no display of its own."""

import logging

log = logging.getLogger("etude.progress")
"""A run's display shows these records. Where there is none, they are notices like any other."""
log.setLevel(logging.INFO)
