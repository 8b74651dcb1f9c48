"""Linear models for all folds at once, trained on all workers together."""
