"""Devices, optimisers and learning-rate schedules."""
