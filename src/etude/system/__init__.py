"""Plumbing that knows nothing of training: processes, RPC, files, HTTP and imports."""
