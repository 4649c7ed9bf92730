"""A model's log joint density as a function of its latents, for the diagnosis and the reports."""
