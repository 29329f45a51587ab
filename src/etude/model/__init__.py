"""Loading, LoRA, tree attention and log-probs over transformers' model definitions."""
