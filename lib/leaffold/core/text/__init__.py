"""Text as sparse TF-IDF vectors."""
