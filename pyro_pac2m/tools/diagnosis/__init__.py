"""Tells from a trained guide whether these losses can help, and where the model is wrong."""
