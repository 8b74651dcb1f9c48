"""The neural heads."""
