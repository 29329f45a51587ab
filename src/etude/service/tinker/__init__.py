"""The Tinker API: sessions, ordered requests and their futures, adapters and checkpoints."""
