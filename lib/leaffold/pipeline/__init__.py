"""The fit, from top to bottom: read, roles, holdout and folds, text scores, leaves, head, model and report."""
