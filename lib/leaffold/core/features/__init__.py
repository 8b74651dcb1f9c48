"""Feature generators, and the featurizer that runs them."""
