"""Turns data as users hold them into the arguments of a model."""
