"""Moves a trained guide until its predictions have the means that the ELBO gives them."""
