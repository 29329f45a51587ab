"""What the samplers and learners of one process settle between them."""
