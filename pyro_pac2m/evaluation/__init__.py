"""Fitting, held-out scoring and comparison. It uses the losses, and they never use it."""
