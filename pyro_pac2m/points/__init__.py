"""One run of a model, and what it is made of: its sites, their roles, and the data points."""
