"""Extra runs of a model that disturb neither the model nor the process."""
