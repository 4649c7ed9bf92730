"""Runs a model and its guide for many particles, on the fastest engine that is right."""
