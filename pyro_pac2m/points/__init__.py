"""From a model's and a guide's traces to per-point log-likelihoods, weights and the KL."""
