"""Trains under several losses on equal terms, and judges the result."""
