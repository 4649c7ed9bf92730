"""Finds the optimum of the ELBO, from which a fit starts and whose means it keeps."""
