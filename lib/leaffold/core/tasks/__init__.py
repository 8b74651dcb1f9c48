"""Prediction tasks, and the label's encoding."""
