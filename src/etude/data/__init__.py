"""Task files as people really save them."""
