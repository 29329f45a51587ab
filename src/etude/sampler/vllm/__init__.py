"""vLLM as a sampler: its server process, and the client that samples and updates weights."""
