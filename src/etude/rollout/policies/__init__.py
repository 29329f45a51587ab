"""What can answer a conversation: a local model, an endpoint, a script or a person."""
