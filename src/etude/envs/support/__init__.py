"""Customer support by a written policy. See docs/support.md."""
