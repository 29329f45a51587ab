"""From scored groups to per-token advantages, and the losses that read them."""
