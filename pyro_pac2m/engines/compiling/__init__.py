"""Captures loss and gradient as one graph, and watches for whatever would make it stale."""
