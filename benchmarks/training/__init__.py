"""Whether a fit finishes, and knows when it has not."""
