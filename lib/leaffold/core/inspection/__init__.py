"""Model inspection: explanations, feature importance, warnings about the data, and the samples behind the report."""
