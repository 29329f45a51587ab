"""Rollout workers: episodes that are played in other processes than the trainer's."""
