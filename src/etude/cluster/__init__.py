"""Running engines and rollout workers on Ray. A run without `[cluster]` imports none of it."""
