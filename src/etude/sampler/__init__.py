"""The samplers: the built-in engine with its runners, and a client for vLLM."""
