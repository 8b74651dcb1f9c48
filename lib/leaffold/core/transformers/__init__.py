"""Pretrained transformers: encoding and fine-tuning. Their libraries are imported on first use."""
