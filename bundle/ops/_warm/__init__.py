"""Starts a model from weights that were saved for another."""
