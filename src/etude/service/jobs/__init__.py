"""Jobs: what one may ask for, its place in the queue, and its process."""
