"""What a model is: its sites, plates, roles and dependencies."""
