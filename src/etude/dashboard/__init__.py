"""Pages over run folders and skill libraries. They only read."""
