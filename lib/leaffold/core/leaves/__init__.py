"""Leaf-index features, and which rows their ensembles learn from."""
