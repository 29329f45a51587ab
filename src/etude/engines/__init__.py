"""Building a policy's sampler and learner, dividing memory between them, and weight sync."""
