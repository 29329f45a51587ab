"""Jobs: admission, recipe validation, the queue, and what a job's process does."""
