"""Loading pretrained transformers from Hugging Face or a directory."""
