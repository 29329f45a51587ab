"""Environments in another process, over OpenEnv's WebSocket protocol."""
