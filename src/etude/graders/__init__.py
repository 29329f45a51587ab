"""Functions that compare a reply with a gold answer."""
