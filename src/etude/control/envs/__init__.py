"""The built-in environments, and adapters for those written for other libraries."""
