"""The shared service: a durable queue of jobs, the Tinker and OpenAI APIs, and their client."""
