"""Heads: the models that learn from the feature table."""
