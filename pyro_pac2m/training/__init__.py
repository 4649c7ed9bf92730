"""A training loop for any Pyro loss."""
