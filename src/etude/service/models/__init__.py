"""Models that are kept loaded for the Tinker and OpenAI APIs, each in a process of its own."""
